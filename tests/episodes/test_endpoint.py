"""The `openai` client against the endpoint in a real worker, with scripted replies."""

import json
import pickle
import socket
from dataclasses import replace
from unittest.mock import patch
from urllib.parse import urlsplit

import psutil
import pytest
from openai.types import Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from megatron_fp4.rewards import UNGRADED, Grade
from megatron_fp4.rollouts.record import Request, Rollout
from tests.support.api_agents import ADD
from tests.support.episodes import API_AGENTS
from tests.support.grading import PROMPT
from tests.support.scripted import AGENTS, CLOSE, TOKENIZER, call, play, runner_for
from tests.support.waiting import wait_until

LIMITS = ("rollout.max_turns=6", "rollout.max_tool_tokens=20", "data.max_prompt_tokens=300")


@pytest.fixture(scope="module")
def runner():
    with socket.socket() as proxy:
        proxy.bind(("127.0.0.1", 0))  # It never listens, so a call through this proxy would fail.
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        with (
            patch.dict("os.environ", http_proxy=url, no_proxy="", NO_PROXY=""),
            runner_for(f"rollout.episode={API_AGENTS}:obey", "reward.workers=1", *LIMITS) as runner,
        ):
            yield runner


@pytest.fixture
def run(runner, tmp_path):
    """Play one episode, and return its response and what its script has `seen`."""

    def run(*lines, replies=(), say=None):
        row = {"script": "\n".join(lines), "replies": replies, "seen": tmp_path / "seen"}
        (response,) = play(runner, row, say=say)
        assert response.grade == UNGRADED or response.grade.error is None
        return response, pickle.loads(row["seen"].read_bytes())

    return run


def opening(text):
    return TOKENIZER.encode(f"<|open|>user\n{text}<|close|>\n<|open|>assistant\n")


def said(text):
    return [*text.encode(), CLOSE]


def trained_texts(response):
    """Return the sampled text that each sequence trains on."""
    return [TOKENIZER.decode(r.response_ids[r.response_mask]) for r in response.rollouts]


def say_seed(request):
    return f"{request.seed % 10**6:06}"


def test_a_call_that_extends_an_earlier_one_goes_on_from_its_sampled_ids(run):
    response, (completion,) = run(
        "first = await ask(user('Hi'))",
        "options = {'logprobs': True, 'extra_body': {'return_token_ids': True}}",
        "seen.append(await create(user('Hi'), first, user('<|close|>'), **options))",
        # Tokenised again, the first reply would be one special token.
        replies=["<|open|>", "é"],
    )
    before, after = map(TOKENIZER.encode, ("\n<|open|>user\n", "<|close|>\n<|open|>assistant\n"))
    between = [*before, *b"<|close|>", *after]
    mask = [True] * 9 + [False] * len(between) + [True] * 3
    ids = [*said("<|open|>"), *between, *said("é")]
    expected = Rollout(opening("Hi"), ids, [-1.0 * m for m in mask], "stop", mask)
    assert response.rollouts == [expected]

    (choice,) = ChatCompletion.model_validate(completion, strict=True).choices
    prompt = opening("Hi") + ids[:-3]
    assert (choice.message.content, choice.finish_reason) == ("é", "stop")
    assert (completion["prompt_token_ids"], choice.token_ids) == (prompt, said("é"))
    assert [(bytes(t.bytes), t.logprob) for t in choice.logprobs.content] == [
        (token, -1.0) for token in (b"\xc3", b"\xa9", b"<|close|>")
    ]
    counts = {"prompt_tokens": len(prompt), "completion_tokens": 3, "total_tokens": len(prompt) + 3}
    assert completion["usage"] == counts


def test_a_call_can_go_on_from_a_turn_of_chat_reply(run):
    response, _ = run("await chat.reply()", "await ask(*chat.messages, user('More'))")
    assert (trained_texts(response), response.rollout.prompt_ids.tolist()) == (
        ["DoneDone"],
        PROMPT.ids,
    )


def test_tool_calls_are_recognised_however_the_client_sends_them_back(run):
    reply = "<think>Hm.</think> Adding. " + call("add", b=1, a="é")
    response, (completion,) = run(
        "seen.append(first := await create(user('Hi'), tools=[ADD]))",
        "function = {'name': 'add', 'arguments': json.dumps({'a': 'é', 'b': 1}, indent=1)}",
        "calls = [{'id': 'mine', 'type': 'function', 'function': function}]",
        "back = assistant([{'type': 'text', 'text': 'Adding.\\n'}]) | {'tool_calls': calls}",
        "output = {'role': 'tool', 'tool_call_id': 'mine', 'content': 'x' * 10**6}",
        "await ask(user('Hi'), back, output, tools=[ADD])",
        replies=[reply],
    )
    (choice,) = ChatCompletion.model_validate(completion, strict=True).choices
    (tool_call,), message = choice.message.tool_calls, choice.message
    assert (message.content, message.reasoning_content) == ("Adding.", "Hm.")
    assert (choice.finish_reason, tool_call.function.name) == ("tool_calls", "add")
    assert json.loads(tool_call.function.arguments) == {"b": 1, "a": "é"}
    assert trained_texts(response) == [reply + "Done"]
    assert json.dumps([ADD]) in response.prompt_text
    output = response.episode.transcript[1]
    assert (output["name"], output["content"]) == ("add", "x" * 20 + "\n[output cut]")


def test_a_call_stays_text_if_it_is_malformed_or_no_tools_are_offered(run):
    good, bad = call("add"), "<tool_call>{</tool_call>"
    response, (*texts, single) = run(
        "seen.append(await ask(user('Hi'), tools=[ADD]))",
        "seen.append(await ask(user('Hi')))",
        "seen.append(await ask(user('Hi'), tools=[ADD], tool_choice='none'))",
        "seen.append(await ask(user('Hi'), tools=[ADD], parallel_tool_calls=False))",
        replies=[bad, good, good, good + good],
    )
    assert texts == [{"role": "assistant", "content": text} for text in (bad, good, good)]
    assert (len(single["tool_calls"]), response.episode.counts["tool_errors"]) == (1, 1)


def test_a_stop_string_is_trained_on_but_not_returned_and_max_tokens_cuts_a_turn(run):
    stops = []

    def say(request):
        stops.append(request.stop)
        return " Act\nSeen: "

    response, (stopped, cut) = run(
        "seen.append(first := await ask(user('Hi'), stop='\\nSeen: '))",
        "back = assistant(first.content + '\\nSeen: ')",
        "seen.append(await create(user('Hi'), back, user('1'), max_completion_tokens=3))",
        say=say,
    )
    assert (stopped["content"], stops) == (" Act", [("\nSeen: ",), ()])
    assert cut["choices"][0]["finish_reason"] == "length"
    assert (trained_texts(response), response.rollout.truncated) == ([" Act\nSeen:  Ac"], False)


def test_a_stream_adds_up_to_the_same_completion(run):
    _, (*chunks, streamed, whole) = run(
        "options = {'tools': [ADD], 'logprobs': True, 'n': 2}",
        "usage = {'stream': True, 'stream_options': {'include_usage': True}}",
        "state = openai.lib.streaming.chat.ChatCompletionStreamState()",
        "async for chunk in await create(user('Hi'), **options, **usage):",
        "  seen.append(chunk), state.handle_chunk(chunk)",
        "seen.extend([state.get_final_completion(), await create(user('Hi'), **options)])",
        say=lambda _: "Adding." + call("add", a=1),
    )

    def parts(completion):
        return completion["usage"]["total_tokens"], [
            (
                choice["message"]["content"],
                choice["message"]["tool_calls"][0]["function"]["arguments"],
                choice["finish_reason"],
                len(choice["logprobs"]["content"]),
            )
            for choice in completion["choices"]
        ]

    assert all(ChatCompletionChunk.model_validate(chunk, strict=True) for chunk in chunks)
    tokens = len(said("Adding." + call("add", a=1)))
    assert parts(streamed) == parts(whole)
    assert parts(whole)[1] == [("Adding.", '{"a": 1}', "tool_calls", tokens)] * 2


def test_a_retry_is_sampled_afresh_and_each_sampled_token_is_trained_once(run):
    response, seen = run(
        "history = [user('Hi'), first := await ask(user('Hi')), user('Go')]",
        "tries = [await ask(*history, seed=1), await ask(*history, seed=1)]",
        "seen.extend([first, *tries, await ask(*history, tries[1], user('On'))])",
        "return 1",
        say=say_seed,
    )
    first, dropped, kept, last = texts = [message["content"] for message in seen]
    assert len(set(texts)) == 4
    assert trained_texts(response) == [first + kept + last, dropped]
    branch = response.rollouts[1]
    assert branch.response_ids[:7].tolist() == said(first)
    assert not branch.logprobs[:7].any()
    assert (response.episode.counts["turns"], response.episode.counts["sequences"]) == (4, 2)


def test_the_reply_that_is_continued_is_the_one_whose_thinking_comes_back(run):
    response, _ = run(
        "await ask(user('Hi'))",
        "await ask(user('Hi'), await ask(user('Hi')), user('Go'))",
        replies=["<think>1</think>A", "<think>2</think>A"],
    )
    assert trained_texts(response) == ["<think>2</think>ADone", "<think>1</think>A"]


def test_a_rewritten_history_starts_another_sequence_and_the_last_call_is_graded(run):
    response, _ = run(
        "first = await ask(user('Hi'))",
        "await ask(user('Hi'), first, user('Sum up'))",
        "await ask(user('Hi'), assistant('Edited'), user('Go'))",
        replies=["Long", "Short", "Answer"],
    )
    assert trained_texts(response) == ["Answer", "LongShort"]
    edited = opening("Hi") + TOKENIZER.encode("Edited<|close|>\n") + opening("Go")
    assert [r.prompt_ids.tolist() for r in response.rollouts] == [edited, opening("Hi")]
    assert (response.episode.last_reply, response.grade) == ("Answer", UNGRADED)


def test_an_edited_tool_output_branches_from_the_turn_before_it(run):
    response, _ = run(
        "history = [user('Hi'), await ask(user('Hi'))]",
        "second = await ask(*history, {'role': 'tool', 'content': 'Long output'})",
        "await ask(*history, {'role': 'tool', 'content': 'Cut'}, second, user('Go'))",
        replies=["A", "B", "C"],
    )
    assert trained_texts(response) == ["AC", "B"]
    contents = [message["content"] for message in response.episode.transcript]
    assert contents == ["A", "Cut", "B", "Go", "C"]


def test_tokens_do_not_depend_on_the_order_in_which_different_calls_arrive(run):
    def outcome(*lines):
        response, _ = run(
            "history = [user('Hi'), await ask(user('Hi'))]",
            "calls = [[*history, user('A')], [*history, user('B')], [user('C')]]",
            *lines,
            "return 1",
            say=say_seed,
        )
        return response

    concurrent = outcome("await asyncio.gather(*(ask(*messages) for messages in calls))")
    for order in ((0, 1, 2), (2, 1, 0)):
        ordered = outcome(f"for number in {order}: await ask(*calls[number])")
        assert ordered.sequences == concurrent.sequences
    assert len({text[-6:] for text in trained_texts(concurrent)}) == 3


def test_concurrent_calls_are_in_the_sampler_together_and_each_gets_its_own_turn(runner):
    script = (
        "replies = await asyncio.gather(*(ask(user(name)) for name in 'ABC'))\n"
        "return [reply.content for reply in replies] == ['a', 'b', 'c']"
    )
    prompts = [replace(PROMPT, row={"script": script})]
    batch = runner.play(prompts, [Request(PROMPT.ids, 0)], runner.settings)
    batch.start(0)
    requests = []
    while len(requests) < 3:
        events = batch.poll(60)
        assert events
        requests += [request for _, request in events]
    for request in reversed(requests):
        name = next(name for name in "ABC" if request.prompt_ids == opening(name))
        batch.deliver(0, Rollout(request.input_ids, said(name.lower()), [-1.0] * 2), request.slot)
    assert batch.poll(60) == [(0, batch.response(0).rollout)]
    assert batch.response(0).grade == Grade(1)


def test_episodes_in_one_worker_have_their_own_keys_and_seeds(runner):
    script = "await ask(user(row['name']))\nawait ask(user('Hi'))"
    responses = play(runner, *({"script": script, "name": n} for n in "AB"), say=say_seed)
    prompts = [[r.prompt_ids.tolist() for r in response.rollouts] for response in responses]
    assert prompts == [[opening("Hi"), opening(name)] for name in "AB"]
    assert responses[0].text != responses[1].text


@pytest.mark.parametrize("goes_on", [False, True])
def test_the_turn_of_a_client_that_disconnects_is_still_sampled_and_kept(run, tmp_path, goes_on):
    sampling, gone = tmp_path / "sampling", tmp_path / "gone"

    def say(request):
        sampling.touch()
        wait_until(gone.exists, seconds=60)
        return say_seed(request)

    response, _ = run(
        "task = asyncio.create_task(ask(user('Hi')))",
        f"await until('{sampling}')",
        "task.cancel(), await asyncio.wait([task])",
        f"Path('{gone}').touch()",
        "await ask(user('Hi'))" * goes_on,
        say=say,
    )
    assert len(set(trained_texts(response))) == 1 + goes_on


def test_a_child_process_is_served_even_if_the_episode_blocks_on_it(run):
    response, seen = run("seen.append(ask_from_a_child(chat))")
    assert (seen, trained_texts(response)) == (["Done\n"], ["Done"])


def test_a_wrong_missing_or_finished_key_gets_401(run):
    _, (old_key,) = run("await ask(user('Hi'))", "seen.append(chat.api_key)")
    response, (key, models, *errors) = run(
        "seen.extend([chat.api_key, await client.models.list()])",
        f"for key in ('Bearer {old_key}', f'Bearer {{chat.api_key[:-1]}}', openai.omit):",
        "  headers = {'Authorization': key}",
        "  seen.append(await error_of(ask(user('Hi'), extra_headers=headers)))",
        "seen.append(await error_of(client.models.list(extra_headers=headers)))",
        "await ask(user('Hi'))",
    )
    assert key != old_key
    assert [Model.model_validate(model).id for model in models["data"]] == ["policy"]
    assert [(e["status"], e["code"]) for e in errors] == [(401, "invalid_api_key")] * 4
    assert response.episode.counts["turns"] == 1


def test_a_key_reaches_neither_the_model_nor_an_error_nor_the_log(runner, capfd, tmp_path):
    script = (
        f"Path('{tmp_path}/key').write_text(chat.api_key)\nprint('printed', chat.api_key)\n"
        "await ask(user(chat.api_key))\nchat.add('user', chat.api_key)\nawait chat.reply()\n"
        "raise ValueError(chat.api_key)"
    )
    (response,) = play(runner, {"script": script})
    assert "ValueError: <secret>" in response.grade.error
    assert (tmp_path / "key").read_text().encode() not in pickle.dumps(response)
    wait_until(lambda: "printed <secret>" in capfd.readouterr().err, seconds=60)


def test_the_server_listens_on_loopback_only(run):
    _, (url, pid) = run("await ask(user('Hi'))", "seen.extend([chat.base_url, os.getpid()])")
    sockets = psutil.Process(pid).net_connections()
    listening = [tuple(s.laddr) for s in sockets if s.status == psutil.CONN_LISTEN]
    assert (listening, urlsplit(url).path) == ([("127.0.0.1", urlsplit(url).port)], "/v1")


HI = "user('Hi')"
RAW = "client.post('/chat/completions', cast_to=object, content={})"
BAD_CALLS = {
    "ask()": (400, "messages"),
    "ask({'role': 'judge', 'content': ''})": (400, "messages.0.role"),
    "ask(user([{'type': 'image_url', 'image_url': {'url': ''}}]))": (400, "only text"),
    f"ask({HI}, max_tokens=0)": (400, "max_tokens"),
    f"ask({HI}, stop=[''])": (400, "stop"),
    f"ask({HI}, tools=[{{}}])": (400, "function with a name"),
    f"ask({HI}, tools=[ADD], tool_choice='required')": (400, "bias"),
    f"ask({HI}, response_format={{'type': 'json_object'}})": (400, "bias"),
    f"ask({HI}, top_logprobs=2)": (400, "top_logprobs"),
    f"ask({HI}, extra_body={{'chat_template_kwargs': {{'chat_template': ''}}}})": (400, "set"),
    f"ask({HI}, extra_body={{'chat_template_kwargs': {{'tokenize': 1}}}})": (400, "template"),
    "ask(user('x' * 300))": (400, "context length: the prompt has 319 tokens, and 300 fit"),
    "ask(user('x' * 10**7))": (400, "context length: the prompt has more than 300 tokens"),
    "ask(user('x' * 2**24))": (413, "16 MiB"),
    RAW.format("mebibytes(17)"): (413, "16 MiB"),
    RAW.format("b'{'"): (400, "Invalid JSON"),
    RAW.format("b'[' * 10**5"): (400, "Invalid JSON"),
    RAW.format("b'\\xff'"): (400, "UTF-8"),
    "client.responses.create(model='m', input='Hi')": (404, "only POST /v1/chat/completions"),
}


def test_a_bad_or_oversized_call_gets_openais_error_and_the_episode_goes_on(run):
    lines = [f"seen.append(await error_of({bad}))" for bad in BAD_CALLS]
    response, errors = run(*lines, f"await ask({HI})", "return 1")
    for error, (status, words) in zip(errors, BAD_CALLS.values(), strict=True):
        assert error.keys() == {"status", "message", "type", "param", "code"}
        assert (error["status"], words in error["message"]) == (status, True), error
    assert (response.grade, trained_texts(response)) == (Grade(1), ["Done"])


@pytest.mark.parametrize(
    ("lines", "limit"),
    [
        ([f"for _ in range(6): await ask({HI})", f"last = ask({HI})"], "rollout.max_turns=6"),
        ([f"last = ask({HI}, await ask({HI}), user('x' * 400))"], "max_new_tokens=400"),
    ],
)
def test_past_its_limits_a_call_is_refused_and_the_episode_counts_as_truncated(run, lines, limit):
    response, (error,) = run(*lines, "seen.append(await error_of(last))", "return 1")
    assert (error["code"], limit in error["message"]) == ("context_length_exceeded", True)
    assert all(rollout.truncated for rollout in response.rollouts)


def test_sampling_settings_are_warned_of_once_unless_they_are_the_runs_own(run, capsys):
    run(f"await ask({HI}, temperature=1, top_p=1, presence_penalty=0, extra_body={{'top_k': -1}})")
    assert "ignored" not in capsys.readouterr().err
    run(f"for _ in range(2): await ask({HI}, temperature=0, logit_bias={{'1': 5}})")
    warnings = capsys.readouterr().err
    assert warnings.count("temperature=0, which is ignored") == warnings.count("logit_bias") == 1


def test_a_restarted_episode_gets_its_turns_again_and_an_endless_one_is_ended(runner, tmp_path):
    """Each of the two costs a new worker, so they come last."""
    script = (
        f"first = await ask({HI})\nawait asyncio.gather(ask({HI}), ask({HI}, first, user('On')))\n"
        f"if not (mark := Path('{tmp_path}/mark')).exists():\n"
        f"  await ask(user('Lost')), await until('{tmp_path}/other'), mark.touch(), os._exit(1)\n"
        "return 1"
    )
    endless = f"Path('{tmp_path}/other').touch()\nawait until('{tmp_path}/mark')\n"
    endless += (
        "try:\n  while True: await error_of(ask(user('Loop')))\nfinally:\n"
        f"  Path('{tmp_path}/last').write_text((await error_of(ask({HI})))['code'])"
    )
    prompts = []

    def say(request):
        prompts.append(request.prompt_ids)
        return say_seed(request)

    restarted, looped = play(runner, {"script": script}, {"script": endless}, say=say)
    assert (restarted.grade, restarted.episode.counts["turns"]) == (Grade(1), 3)
    assert (prompts.count(opening("Hi")), prompts.count(opening("Lost"))) == (3, 1)
    assert (looped.grade, looped.episode.limit) == (UNGRADED, "rollout.max_turns=6")
    assert (tmp_path / "last").read_text() == "invalid_api_key"


def test_an_episode_that_never_asks_for_the_url_imports_no_server():
    script = "await chat.reply()\nreturn 'aiohttp' in __import__('sys').modules"
    with runner_for(f"rollout.episode={AGENTS}:obey", "reward.workers=1") as runner:
        (response,) = play(runner, {"script": script})
    assert response.grade == Grade(0)


def test_the_garbage_collector_scans_an_episodes_objects_and_not_the_imported_ones(run):
    _, seen = run(
        "import gc",
        "await ask(user('Hi'))",
        "scanned = set(map(id, gc.get_objects()))",
        "seen.extend([id(chat) in scanned, id(openai.AsyncOpenAI) in scanned])",
    )
    assert seen == [True, False]
