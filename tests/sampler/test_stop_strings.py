from dataclasses import replace

import pytest

from megatron_fp4.chat import load_tokenizer
from megatron_fp4.errors import UserError
from megatron_fp4.rollouts.record import Request, Rollout
from megatron_fp4.sampler import Sampler
from megatron_fp4.sampler.sequence import Sequence
from megatron_fp4.sampler.stop_strings import StopStrings
from tests.support.models import backward, same_bits, trainer_for
from tests.support.runs import random_requests, tiny_config

PIECES = [b"a </", b"", b"sea", b"rch>\n", b"\xc3", b"\xa9", b"end"]


@pytest.mark.parametrize(
    ("strings", "kept"),
    [(["</search>"], 4), (["ea"], 3), (["é"], 6), (["end", "h>"], 4), (["end"], 7), (["no"], None)],
)
@pytest.mark.parametrize("chunk", [1, 2, 3, 7])
def test_a_turn_ends_with_the_first_token_that_completes_a_stop_string(strings, kept, chunk):
    tokens = list(range(len(PIECES)))
    sequence = Sequence(0, Request([6], 0), len(tokens), StopStrings(strings, PIECES.__getitem__))
    while not sequence.finish_reason:
        new = tokens[sequence.sampled_tokens :][:chunk]
        sequence.append(new, [-float(token) for token in new], ())
    logprobs = [-float(token) for token in tokens[:kept]]
    assert sequence.to_rollout() == Rollout(
        [6], tokens[:kept], logprobs, "stop" if kept else "length"
    )


def test_stop_strings_cut_responses_alike_with_and_without_drafts_and_keep_equal_bits():
    settings = ("model.tokenizer=digits", "model.vocab_size=13", "rollout.max_new_tokens=90")
    config = tiny_config(*settings, "model.layers=1", "rollout.temperature=0.4")
    (learner, endless), tokenizer = trainer_for(config), load_tokenizer("digits")
    requests = random_requests([5, 60], copies=3, vocabulary=12)
    whole = endless.generate(requests)
    shared = tokenizer.decode(whole[0].response_ids)[40:44]
    own = [tokenizer.decode(rollout.response_ids)[20:26] for rollout in whole]
    requests[1::2] = [replace(r, stop=(s,)) for r, s in zip(requests[1::2], own[1::2], strict=True)]

    expected = []
    for request, rollout in zip(requests, whole, strict=True):
        ids, strings = rollout.response_ids, (shared, *request.stop)
        ends = (n for n in range(len(ids) + 1) if tokenizer.decode(ids[:n]).endswith(strings))
        end = next(ends, None)
        reason = "stop" if end else "length"
        expected.append(Rollout(request.prompt_ids, ids[:end], rollout.logprobs[:end], reason))
    assert len({len(rollout.response_ids) for rollout in expected}) > 2

    for drafts in (0, 3):
        stopping = config.rollout.model_copy(update={"stop": [shared], "draft_tokens": drafts})
        sampler = Sampler(learner.policy, stopping, (), tokenizer=tokenizer)
        assert sampler.generate(requests) == expected
    assert same_bits(expected, backward(learner, expected))


def test_an_empty_stop_string_is_refused():
    with pytest.raises(UserError, match=r"rollout\.stop.*empty"):
        tiny_config("rollout.stop=")
