import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from megatron_fp4_kernels.attention import JOB_HEADER, DecodeTiling, max_jobs, plan_jobs
from megatron_fp4_kernels.runtime.sizes import KEY_SEGMENT

PAGE = 64


def page_table(lengths, groups, shared_pages):
    pages = np.arange(len(lengths) * 80, dtype=np.int32).reshape(len(lengths), 80)
    for row, group in enumerate(groups):
        pages[row, :shared_pages] = pages[groups.index(group), :shared_pages]
    return pages


@given(
    st.lists(st.tuples(st.integers(1, 3000), st.integers(0, 2)), max_size=12),
    st.integers(0, 20),
    st.integers(1, 4),
    st.sampled_from([64, 21, 8, 1]),
    st.sampled_from([1, 5, 66]),
)
def test_jobs_cover_each_token_and_segment_once_and_read_the_tokens_own_pages(
    responses, shared_pages, tokens, job_tokens, programs
):
    lengths = np.array([shared_pages * PAGE + length for length, _ in responses], np.int64)
    pages = page_table(lengths, [group for _, group in responses], shared_pages)
    tiling = DecodeTiling(job_tokens, programs)
    count, *jobs = plan_jobs(pages, lengths, tokens, PAGE, tiling).tolist()
    assert count[0] == len(jobs)
    covered = []
    for first, last, sequence, *members in jobs:
        for token in (member for member in members if member >= 0):
            covered += [(token, segment) for segment in range(first, last + 1)]
            read = slice(first * KEY_SEGMENT // PAGE, (last + 1) * KEY_SEGMENT // PAGE)
            assert np.array_equal(pages[sequence, read], pages[token // tokens, read])
    expected = [
        (t, s)
        for t in range(len(lengths) * tokens)
        for s in range(-(-lengths[t // tokens] // KEY_SEGMENT))
    ]
    assert sorted(covered) == expected
    segments = int((-(-lengths // KEY_SEGMENT)).sum())
    assert len(jobs) <= max_jobs(segments * -(-tokens // job_tokens), tiling)


def test_one_long_sequence_is_split_into_jobs_and_many_short_ones_are_not():
    def jobs(lengths):
        lengths = np.array(lengths)
        pages = page_table(lengths, [0] * len(lengths), 0)
        return plan_jobs(pages, lengths, 1, PAGE, DecodeTiling(job_tokens=8, programs=66))[1:]

    assert len(jobs([10 * KEY_SEGMENT])) == 10
    whole = jobs([2 * KEY_SEGMENT + 100] * 64)
    assert whole[:, : JOB_HEADER - 1].tolist() == [[0, 2]] * 64


def test_programs_get_equal_shares_when_whole_sequences_would_divide_unevenly():
    lengths, programs = np.full(80, 5000), 66
    pages = page_table(lengths, [0] * len(lengths), 0)
    jobs = plan_jobs(pages, lengths, 1, PAGE, DecodeTiling(8, programs))[1:]
    segments = (jobs[:, 1] - jobs[:, 0] + 1) * (jobs[:, JOB_HEADER] >= 0)
    by_program = np.bincount(np.arange(len(jobs)) % programs, segments)
    assert by_program.sum() == 800 and by_program.max() == 13
