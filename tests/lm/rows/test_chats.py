"""What is trained is what the row says, in the tokens in which the model would write it."""

import json

import pytest
from mlx_lm.tokenizer_utils import TokenizerWrapper
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from sharded_lm.rows import messages
from sharded_lm.rows.chats import Chats
from sharded_lm.rows.sequence import BadRow
from sharded_lm.rows.summary import _marked
from sharded_lm.rows.template import Template
from sharded_lm.rows.texts import Texts

SPECIAL = ["<end>", "<start>", "<user>", "<assistant>", "<tool>", "<system>"]
CALLS = "{% for c in m.tool_calls %}[{{ c.function.name }} ARGUMENTS]{% endfor %}"
AS_JSON = CALLS.replace("ARGUMENTS", "{{ c.function.arguments | tojson }}")
LAST_THINKS = (
    "{% if loop.last and m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
)


def template(body="{{ m.content }}", end="<end>\n", opening="", head=""):
    turn = "<{{ m.role }}>" + body + "{{ " + repr(end) + " }}"
    prompt = "{% if add_generation_prompt %}{{ " + repr(f"<assistant>{opening}") + " }}{% endif %}"
    return head + "{% for m in messages %}" + turn + "{% endfor %}" + prompt


def tokenizer_with(chat_template, stops=("<end>",), adds_start=False):
    """A token for each byte, and one for two opening brackets."""
    words = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "(("]
    inner = Tokenizer(models.BPE({word: i for i, word in enumerate(words)}, [("(", "(")]))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    inner.add_special_tokens(SPECIAL)
    if adds_start:
        marks = [("<start>", inner.token_to_id("<start>"))]
        inner.post_processor = processors.TemplateProcessing("<start> $A", special_tokens=marks)
    fast = PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="<end>", chat_template=chat_template
    )
    return TokenizerWrapper(fast, eos_token_ids=fast.convert_tokens_to_ids(list(stops)))


def user(content, **more):
    return {"role": "user", "content": content, **more}


def reply(content, **more):
    return {"role": "assistant", "content": content, **more}


def calling(arguments, content=None, count=1):
    return reply(content, tool_calls=[{"function": {"name": "f", "arguments": arguments}}] * count)


def trained(chat, chat_template=None, train_on="replies", stops=("<end>",), limit=999, **row):
    tokenizer = tokenizer_with(chat_template or template(), stops)
    chats = Chats(Template(tokenizer), train_on, limit)
    found = chats.row(messages.from_messages({"messages": chat, **row}, "messages"))
    return [_marked(sequence, tokenizer.decode) for sequence in found.sequences]


TWO_TURNS = [user("a"), reply("b"), user("c"), reply("d")]


@pytest.mark.parametrize(
    ("train_on", "want"),
    [
        ("all", "<user>⟦a<end>\n<assistant>b<end>\n<user>c<end>\n<assistant>d<end>\n⟧"),
        ("replies", "<user>a<end>\n<assistant>⟦b<end>⟧\n<user>c<end>\n<assistant>⟦d<end>⟧"),
        ("last_reply", "<user>a<end>\n<assistant>b<end>\n<user>c<end>\n<assistant>⟦d<end>⟧"),
    ],
)
def test_train_on_says_which_tokens_are_targets(train_on, want):
    assert trained(TWO_TURNS, train_on=train_on) == [want]


def test_messages_after_the_last_reply_are_targets_only_under_all():
    assert trained(TWO_TURNS[:3], train_on="last_reply") == ["<user>a<end>\n<assistant>⟦b<end>⟧"]
    assert trained(TWO_TURNS[:3], train_on="all")[0].endswith("b<end>\n<user>c<end>\n⟧")


@pytest.mark.parametrize(
    "mark", [{"weight": 0}, {"weight": 0.0}, {"train": False}, {"loss": False}]
)
def test_a_reply_of_weight_zero_is_never_a_target(mark):
    chat = [user("a"), reply("b", **mark), user("c"), reply("d", weight=1)]
    assert trained(chat) == trained(TWO_TURNS, train_on="last_reply")
    assert "<assistant>⟧b<end>⟦\n<user>" in trained(chat, train_on="all")[0]
    assert trained(chat[:2], train_on="last_reply") == []


@pytest.mark.parametrize("train_on", ["replies", "all"])
def test_where_earlier_thoughts_are_dropped_each_reply_follows_its_own_prompt(train_on):
    chat = [user("a"), reply("b", thinking="x"), user("c"), reply("d", reasoning="y")]
    first, second = trained(chat, template(LAST_THINKS + "{{ m.content }}"), train_on)
    assert first.endswith("<think>x</think>b<end>⟧")
    assert second.startswith("<user>a<end>\n<assistant>b<end>\n<user>")
    rest = "⟦c<end>\n<assistant>" if train_on == "all" else "c<end>\n<assistant>⟦"
    assert f"<user>{rest}<think>y</think>d<end>" in second


def test_a_template_that_ends_no_turn_stops_at_the_next_role():
    chat = [user("a"), calling({}), {"role": "tool", "content": "c"}, reply("d")]
    open_ended = template("{{ m.content }}" + AS_JSON, end="")
    got = trained(chat, open_ended, stops=("<end>", "<user>", "<tool>"))
    assert got == ["<user>a<assistant>⟦[f {}]<tool>⟧c<assistant>⟦d<user>⟧"]
    assert trained(chat[:2], open_ended) == ["<user>a<assistant>⟦[f {}]<end>⟧"]


def test_a_reply_ends_at_its_first_stop_token_and_not_at_one_in_its_text():
    assert trained(TWO_TURNS[:2], template(end="<end>\n<end>"))[0].endswith("⟦b<end>⟧")
    assert trained([user("a"), reply("b<end>c")], template(end=""))[0].endswith("⟦b<end>c<end>⟧")


@pytest.mark.parametrize(
    ("opening", "content", "want"),
    [
        ("(((", "7", "<assistant>(((⟦7<end>⟧"),
        ("[", "[7]", "<assistant>[⟦[7]<end>⟧"),
        ("<think>\n", "7", "<think>\n⟦\n</think>\n\n7<end>⟧"),
        ("<think>\n", "<think>x</think>7", "<think>\n⟦x\n</think>\n\n7<end>⟧"),
    ],
)
def test_the_whole_answer_follows_a_prompt_that_the_finished_chat_lacks(opening, content, want):
    strips = template("{{ m.content.split('</think>')[-1] }}", opening=opening)
    assert trained([user("a"), reply(content)], strips)[0].endswith(want)


def test_a_system_message_that_only_the_prompt_has_is_kept():
    body = "{{ messages[0].content if loop.last and m.role == 'user' }}{{ m.content }}"
    moves = template(body).replace("in messages %}", "in messages[1:] %}")
    chat = [{"role": "system", "content": "S"}, *TWO_TURNS[:2]]
    assert trained(chat, moves) == ["<user>Sa<end>\n<assistant>⟦b<end>⟧"]


def test_no_token_spans_the_end_of_the_prompt():
    brackets = template("({{ m.content }}", opening="(")
    assert trained([user("a"), reply("(b")], brackets)[0].endswith("<assistant>(⟦(b<end>⟧")


@pytest.mark.parametrize("arguments", [{"k": "v"}, '{"k":"v"}', json.dumps('{"k": "v"}')])
@pytest.mark.parametrize(
    "written",
    [
        "{{ c.function.arguments | tojson }}",
        "{{ c.function.arguments }}",
        "{{ '' + c.function.arguments }}",
    ],
)
def test_arguments_are_written_as_json_once_by_every_template(arguments, written):
    calls = template("{{ m.content }}" + CALLS.replace("ARGUMENTS", written))
    assert trained([user("a"), calling(arguments)], calls)[0].endswith('⟦[f {"k": "v"}]<end>⟧')


@pytest.mark.parametrize(
    ("message", "want"),
    [
        (reply([{"type": "text", "text": "b "}, {"type": "text", "text": "c"}]), "b c"),
        (reply(4), "4"),
        (reply({"k": True}), '{"k": true}'),
        ({"role": "Assistant ", "content": "b", "tool_calls": None, "weight": None}, "b"),
        (reply(None, function_call={"name": "f", "arguments": "{}"}), "[f {}]"),
        (reply("", tool_calls=[{"name": "f", "arguments": {"k": 1}}]), '[f {"k": 1}]'),
        (reply([{"type": "thinking", "thinking": "x"}]), "<think>x</think>"),
    ],
)
def test_other_spellings_of_a_reply_are_trained_as_text(message, want):
    everything = template(LAST_THINKS + "{{ m.content }}" + AS_JSON)
    assert trained([user("a"), message], everything)[0].endswith(f"⟦{want}<end>⟧")


ONE_CALL = template("{{ m.content }}" + AS_JSON.replace("m.tool_calls", "(m.tool_calls or [])[:1]"))
CALL_OR_TEXT = template("{{ m.content if not m.tool_calls }}" + AS_JSON)
KNOWN_ROLES = template("{{ m.content if m.role in ['user', 'assistant'] }}")


@pytest.mark.parametrize(
    ("chat", "chat_template", "why"),
    [
        ([user("a"), calling({})], None, "drops a tool call of message 2"),
        ([user("a"), calling({}, "I call f")], None, "drops a tool call of message 2"),
        ([user("a"), calling({}), user("c"), reply("d")], None, "drops a tool call of message 2"),
        ([user("a"), calling({}, count=2)], ONE_CALL, "drops a tool call of message 2"),
        ([user("a"), calling({}, "Look")], CALL_OR_TEXT, "drops the content of message 2"),
        ([user("a"), reply("b", thinking="x")], None, "drops the thought of message 2"),
        ([{"role": "human", "content": "q"}, reply("b")], KNOWN_ROLES, "drops message 1, whose"),
        ([user(None), reply("b")], None, "message 1 is null"),
        ([user("a"), reply(None)], None, "message 2 is null"),
        ([user([{"type": "image"}]), reply("b")], None, "a part of type 'image'"),
        ([user("a"), calling("{k: v}")], ONE_CALL, "'arguments' of a tool call in message 2"),
        ([user("a"), reply("b", weight=0.5)], None, "'weight' of message 2 is 0.5"),
    ],
)
@pytest.mark.parametrize("train_on", ["all", "replies", "last_reply"])
def test_what_would_be_lost_is_refused(chat, chat_template, why, train_on):
    with pytest.raises(BadRow, match=why):
        trained(chat, chat_template, train_on)


def test_tools_that_the_model_would_never_see_are_refused():
    tools = [{"type": "function", "function": {"name": "f"}}]
    with pytest.raises(BadRow, match="drops the row's 'tools'"):
        trained(TWO_TURNS, tools=tools)
    shown = template(head="{{ tools[0].function.name if tools }}")
    assert trained(TWO_TURNS, shown, tools=json.dumps(tools))[0].startswith("f<user>")


def test_a_message_that_the_template_only_quotes_is_no_loss():
    assert trained([user('"a"\n'), reply("\xe9\n")], template("{{ m.content | tojson }}"))


def test_replies_past_the_limit_are_not_rendered(monkeypatch):
    renders, render = [], Template.render
    monkeypatch.setattr(Template, "render", lambda *a, **k: renders.append(1) or render(*a, **k))
    (cut,) = trained(TWO_TURNS * 500, limit=8)
    assert cut.count("⟦") == 1 and len(renders) < 10


@pytest.mark.parametrize("text", ["<start>a<end>", "a", "<start>a"])
def test_a_text_has_one_start_and_one_stop(text):
    tokenizer = tokenizer_with(None, adds_start=True)
    assert _marked(Texts(tokenizer).sequence(text, "text"), tokenizer.decode) == "<start>⟦a<end>⟧"
