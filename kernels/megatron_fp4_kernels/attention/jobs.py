"""The host-side planner that divides decode attention among programs.

A job is a run of consecutive segments and the tokens that attend to them. Those tokens are one
sequence's newest token and its drafts, or the tokens of several sequences that share the segments'
pages through the prefix cache. Long runs keep a program's loads in flight, and short runs let a few
long sequences fill the GPU. The plan never changes a bit of the result.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..runtime.sizes import KEY_BLOCK, KEY_SEGMENT

# A job's row starts with its first segment, its last segment, and a sequence whose page table holds
# them. Its tokens follow.
JOB_HEADER = 3
_RUN_LENGTHS = (1, 2, 3, 4, 8)
# Starting a job costs a program about as much time as reading this many keys.
_START_COST = 2 * KEY_BLOCK

Table = NDArray[np.int32]
Integers = NDArray[np.int64]
Flags = NDArray[np.bool_]


class DecodeTiling(NamedTuple):
    """How many tokens' query heads fit in one job, and how many programs serve one KV head."""

    job_tokens: int
    programs: int


class _Split(NamedTuple):
    """One way to divide the work: each job's first single-segment job, and its program."""

    starts: Integers
    program: Integers


def plan_jobs(
    pages: Table,
    max_lengths: Integers,
    tokens: int,
    page_size: int,
    tiling: DecodeTiling,
) -> Table:
    """Plan the jobs for every decode step in which no sequence exceeds its `max_lengths`.

    pages: [sequences, max pages] int32, the page table.
    max_lengths: [sequences] int64, an upper bound on each sequence's number of keys.
    tokens: each sequence's tokens in one step.

    Returns [1 + jobs, JOB_HEADER + job_tokens] int32. The first row starts with the number of
    jobs. The jobs follow, with their tokens padded with -1. Programs take them round-robin, so
    empty jobs fill the turns of a program that has few.
    """
    job_tokens, programs = tiling
    segments, key_counts = _single_segment_jobs(pages, max_lengths, tokens, job_tokens, page_size)
    if not len(segments):
        return np.zeros((1, segments.shape[1]), np.int32)
    continues_run = np.zeros(len(segments), bool)
    same_tokens = (np.diff(segments[:, JOB_HEADER:], axis=0) == 0).all(1)
    continues_run[1:] = same_tokens & (np.diff(segments[:, 0]) == 1)
    splits = [
        *(_runs_of(length, continues_run, key_counts, programs) for length in _RUN_LENGTHS),
        _equal_shares(continues_run, key_counts, programs),
    ]
    split = min(splits, key=lambda split: _makespan(split, key_counts))
    jobs = segments[split.starts]
    jobs[:, 1] = np.maximum.reduceat(segments[:, 0], split.starts)
    return _round_robin(jobs, split.program, programs)


def max_jobs(segment_jobs: int, tiling: DecodeTiling) -> int:
    """Return the most jobs that `plan_jobs` can give, empty ones included.

    segment_jobs: how many jobs there would be if each had a single segment.

    Every program has as many rows as the one with the most jobs. With `_START_COST`, a job of one
    key costs over a fifth of a full segment's, so a program has at most five times the mean.
    """
    return 5 * (segment_jobs + 2 * tiling.programs)


def _runs_of(length: int, continues_run: Flags, key_counts: Integers, programs: int) -> _Split:
    """Cut each run into jobs of `length` segments, and deal them out, longest first."""
    # A short last segment is not worth a job of its own, unless there are programs to spare.
    is_worth_a_job = (key_counts > KEY_SEGMENT // 2) | (len(key_counts) <= programs)
    is_cut = (_index_in_run(~continues_run) % length == 0) & is_worth_a_job
    starts = np.flatnonzero(~continues_run | is_cut)
    longest_first = np.argsort(-np.add.reduceat(key_counts, starts), kind="stable")
    return _Split(starts, np.argsort(longest_first) % programs)


def _equal_shares(continues_run: Flags, key_counts: Integers, programs: int) -> _Split:
    """Give each program a contiguous and equal share of all the segments, as in stream-K."""
    costs = key_counts + _START_COST * ~continues_run
    program = (costs.cumsum() - costs // 2) * programs // (costs.sum() + 1)
    starts = np.flatnonzero(~continues_run | (np.diff(program, prepend=-1) != 0))
    return _Split(starts, program[starts])


def _makespan(split: _Split, key_counts: Integers) -> float:
    """Return the busiest program's work."""
    costs = np.add.reduceat(key_counts, split.starts) + _START_COST
    return np.bincount(split.program, costs).max()


def _round_robin(jobs: Table, program: Integers, programs: int) -> Table:
    """Return the table in which each program finds its `jobs` in every `programs`-th row."""
    by_program = np.argsort(program, kind="stable")
    jobs, program = jobs[by_program], program[by_program]
    turn = _index_in_run(np.diff(program, prepend=-1) != 0)
    busiest_first = np.argsort(-np.bincount(program, minlength=programs), kind="stable")
    row = turn * programs + np.argsort(busiest_first)[program]
    table = np.full((row.max() + 2, jobs.shape[1]), -1, np.int32)
    table[:, :JOB_HEADER] = 0
    table[0], table[1 + row] = row.max() + 1, jobs
    return table


def _single_segment_jobs(
    pages: Table, max_lengths: Integers, tokens: int, job_tokens: int, page_size: int
) -> tuple[Table, Integers]:
    """Return jobs of one segment each, sorted by token and segment, and their numbers of keys."""
    sequence, segment = np.nonzero(
        max_lengths[:, None] > np.arange(0, max_lengths.max(initial=0), KEY_SEGMENT)
    )
    last = np.minimum(max_lengths[sequence], (segment + 1) * KEY_SEGMENT) - 1
    # The prefix cache shares a page only if it shares all earlier ones. So sequences that share a
    # segment's last page share the whole segment.
    page = pages[sequence, last // page_size]
    pair = np.argsort(page, kind="stable").repeat(tokens)
    column = _index_in_run(np.diff(page[pair], prepend=-1) != 0) % job_tokens
    first = pair[column == 0]

    jobs = np.full((len(first), JOB_HEADER + job_tokens), -1, np.int32)
    jobs[:, :JOB_HEADER] = np.column_stack((segment, segment, sequence))[first]
    token = sequence[pair] * tokens + np.arange(len(pair)) % tokens
    jobs[np.cumsum(column == 0) - 1, JOB_HEADER + column] = token
    order = np.lexsort((jobs[:, 0], jobs[:, JOB_HEADER]))
    return jobs[order], last[first][order] % KEY_SEGMENT + 1


def _index_in_run(is_first: Flags) -> Integers:
    """Return each element's distance from the latest element at which `is_first` is true."""
    index = np.arange(len(is_first))
    return index - np.maximum.accumulate(index * is_first)
