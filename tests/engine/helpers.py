"""A small tokenizer, and ways to steer and to disturb the engine."""

import contextlib
import string
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import LlamaTokenizer, PreTrainedTokenizerFast

import warploom
from tests.models.tiny import save_tiny
from warploom import SamplingParams
from warploom.engine.core import EngineCore
from warploom.engine.request import Request

_SUBMIT, _ACCEPT = EngineCore.submit, Request.accept

BOS, EOS, IM_START, IM_END = range(4)
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'narrator' %}{{ raise_exception('no narrators') }}{% endif %}"
    "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
    "{% endfor %}<|im_start|>assistant{{ '\n' }}"
)


def byte_tokenizer(chat_template=TEMPLATE):
    """Four special tokens, then one token a byte. It puts BOS before a text."""
    special = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
    names = special + sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, []))
    core.add_special_tokens(special)
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=chat_template
    )


def sentencepiece_tokenizer(chat_template=TEMPLATE, **options):
    """As Llama 2's: a space joins the word after it, and other characters fall back to bytes."""
    special = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<unk>"]
    words = ["user", "assistant", "system", "Hello", "world", "Hi"]
    words += [f"▁{word}" for word in words]
    merges = [(word[:at], word[at]) for word in words[::-1] for at in range(1, len(word))]
    names = special + [f"<0x{byte:02X}>" for byte in range(256)]
    names += [*string.ascii_letters, "▁", *map("".join, merges)]
    vocabulary = {name: index for index, name in enumerate(dict.fromkeys(names))}
    options |= {"extra_special_tokens": special[2:4], "add_bos_token": True}
    tokenizer = LlamaTokenizer(vocabulary, list(dict.fromkeys(merges)), **options)
    tokenizer.chat_template = chat_template
    return tokenizer


def spell(text):
    return byte_tokenizer().encode(text, add_special_tokens=False)


def save_talker(folder, chat_template=TEMPLATE, **config):
    """A tiny model with `byte_tokenizer`."""
    save_tiny(folder, vocab_size=260, **config)
    byte_tokenizer(chat_template).save_pretrained(folder)
    return folder


def user(content):
    return [{"role": "user", "content": content}]


def prompt_of(length, seed=0):
    return torch.randint(256, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


def greedy(max_tokens, **settings):
    return SamplingParams(max_tokens=max_tokens, temperature=0, **settings)


def ids_of(stream):
    return [token for piece in stream for token in piece.token_ids]


def best_ids(llm, prompt, drawn, penalty=1.0, penalised=()):
    """What greedy sampling picks before each of `drawn`, from one pass over the whole text."""
    best = []
    for count, row in enumerate(llm.logits(prompt + drawn[:-1])[len(prompt) - 1:].cpu()):
        seen = [*penalised, *drawn[:count]]
        row[seen] = torch.where(row[seen] > 0, row[seen] / penalty, row[seen] * penalty)
        best.append(int(row.argmax()))
    return best


def script(monkeypatch, tokens):
    """Makes every request draw these tokens. Returns a list that collects the prompts."""
    prompts = []

    def submit(core, request, inbox):
        prompts.append(list(request.tokens))
        _SUBMIT(core, request, inbox)

    def accept(request, _token, logprobs):
        _ACCEPT(request, tokens[request.drawn], logprobs)

    monkeypatch.setattr(EngineCore, "submit", submit)
    monkeypatch.setattr(Request, "accept", accept)
    return prompts


def pages_held(llm):
    """As the next step would find them."""
    return held_by(llm.core.scheduler)


def held_by(scheduler):
    """Pages and states."""
    scheduler.sweep()
    return scheduler.pool.used + (scheduler.cache.states.pool.used if scheduler.cache.states else 0)


def in_threads(function, arguments):
    """`map`, with a thread for each argument, and the threads switching as often as they can."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(len(arguments)) as pool:
            return list(pool.map(function, arguments))
    finally:
        sys.setswitchinterval(interval)


@contextlib.contextmanager
def ctrl_c_at(count):
    """Raises KeyboardInterrupt on entering the engine's or the decoder's `count`th function."""
    root = Path(warploom.__file__).parent
    watched = (str(root / "engine"), str(root / "models"), str(root / "layers"))

    def trace(frame, _event, _argument):
        nonlocal count
        # A generator expression is also entered to be finalised, where nothing can be raised.
        if frame.f_code.co_filename.startswith(watched) and frame.f_code.co_name != "<genexpr>":
            count -= 1
            if count == 0:
                raise KeyboardInterrupt

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(previous)
