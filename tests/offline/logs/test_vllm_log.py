import json

import pytest

CHAT = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 32}
BY_IDS = {"prompt": [1, 2], "temperature": 0.0}


def line(message, time="03-02 09:00:00"):
    return f"\x1b[0;36m(APIServer pid=7)\x1b[0;0m INFO \x1b[90m{time}\x1b[0m [request_logger.py:65] {message}"


def body(name, text=None):
    return line(f"Request {name} JSON body: {text or json.dumps(CHAT)}")


def details(name, prompt="Hello", ids=(1, 2)):
    fields = f"prompt: {prompt!r}, prompt_token_ids: {ids and list(ids)}, prompt_embeds shape: None"
    return line(f"Request {name} details: {fields}.")


def received(name, params="SamplingParams(n=1, temperature=0.0)", lora=None, **time):
    return line(f"Received request {name}: params: {params}, lora_request: {lora}.", **time)


def test_the_servers_other_lines_are_not_records(outcomes):
    log = ["Loading 50%\rLoading 100%", "[rank0] ready", details("cmpl-a-0"), received("cmpl-a-0"), "200 OK"]
    assert outcomes(log) == [(3, BY_IDS)]


@pytest.mark.parametrize("names", [["chatcmpl-a"], ["chatcmpl-from-header"], ["cmpl-a-0", "cmpl-a-1"]])
def test_a_request_with_a_body_comes_out_once(outcomes, names):
    later = [each for name in names for each in (details(name), received(name))]
    assert outcomes([body("a"), *later, body("a"), *later]) == [(1, CHAT), (len(later) + 2, CHAT)]


def test_interleaved_requests_keep_their_own_prompts(outcomes):
    log = [details("a"), details("b", ids=[3]), received("a"), received("b")]
    assert outcomes(log) == [(1, BY_IDS), (2, BY_IDS | {"prompt": [3]})]


def test_a_prompt_that_looks_like_a_log_line_does_not_confuse_the_reader(outcomes):
    prompt = "', prompt_token_ids: [9], \" Received request b: params: ("
    assert outcomes([details("a", prompt), received("a")]) == [(1, BY_IDS)]


def test_a_templated_prompt_with_no_ids_gets_no_second_start_token(outcomes):
    assert outcomes([details("chatcmpl-a", "<s>é\n", None), received("chatcmpl-a")]) == [
        (1, {"prompt": "<s>é\n", "add_special_tokens": False, "temperature": 0.0})
    ]


def test_parameters_that_affect_the_reply_are_kept_and_internal_ones_are_not(read):
    params = (
        "SamplingParams(n=1, seed=0, watermarking=None, stop=['<a: b>'], kind=<Kind.DELTA: 1>, "
        "structured_outputs=StructuredOutputsParams(json=None, regex='a+', _backend=None), extra_args=None)"
    )
    [item] = read([details("a"), received("a", params, "LoRARequest(lora_name='sql', lora_path='/x')")])
    assert item.body == {
        "model": "sql",
        "prompt": [1, 2],
        "seed": 0,
        "stop": ["<a: b>"],
        "structured_outputs": {"regex": "a+"},
    }


@pytest.mark.parametrize(
    ("log", "reason"),
    [
        ([received("a")], "no_body"),
        ([details("a")], "cut_off"),
        ([details("a"), received("a", "PoolingParams(task=embed)")], "not_generation"),
        ([details("a"), received("a", "BeamSearchParams(beam_width=2)")], "unsupported"),
        ([details("a"), received("a", "SamplingParams(seed=print(1))")], "malformed"),
        ([details("a", "x" * 20, range(20)), received("a")], "truncated"),
        ([body("N/A"), details("tokenize-a"), received("tokenize-a", None)], "not_generation"),
        ([body("a", json.dumps(CHAT)[:20])], "truncated"),
    ],
)
def test_a_request_that_cannot_be_rebuilt_is_reported_once(outcomes, log, reason):
    assert outcomes(log) == [(1, reason)]


def test_max_log_len_in_the_startup_line_reveals_truncated_requests(outcomes):
    log = [line("non-default args: {'max_log_len': 2}"), details("a", None), received("a")]
    assert outcomes([*log, body("b", json.dumps(CHAT)[:-2])]) == [(2, "truncated"), (4, "truncated")]


def test_a_missing_brace_is_not_put_back_if_other_bodies_have_theirs(outcomes):
    assert outcomes([body("a"), body("b", json.dumps(CHAT)[:-2])]) == [(1, CHAT), (2, "truncated")]


@pytest.mark.parametrize(
    ("damaged", "expected"),
    [('{"model": "m" INFO 09:00', ["not_json", CHAT]), ('{"model": "m', ["truncated", "truncated"])],
    ids=["mixed with another line", "cut, as by a length limit"],
)
def test_only_a_sign_of_a_length_limit_stops_the_brace_from_being_put_back(outcomes, damaged, expected):
    found = outcomes([body("a", damaged), body("b", json.dumps(CHAT)[:-1])])
    assert [each for _, each in found] == expected


def test_json_logging_is_read_like_text(outcomes):
    record = {"asctime": "03-02 09:00:00", "levelname": "DEBUG"}
    messages = ["Started", f"Request a JSON body: {json.dumps(CHAT)}"]
    assert outcomes([record | {"message": each} for each in messages]) == [(2, CHAT)]


@pytest.mark.parametrize("days", [("12-31", "01-01"), ("02-28", "03-01"), ("02-29", "03-01")])
def test_time_between_requests_is_right_across_new_year_and_leap_day(read, days):
    times = f"{days[0]} 23:59:59", f"{days[1]} 00:00:01"
    first, second = read([each for time in times for each in (details("a"), received("a", time=time))])
    assert second.arrival - first.arrival == 2
