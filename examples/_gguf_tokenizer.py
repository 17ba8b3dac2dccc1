"""The tokenizer and the chat template in a GGUF file's metadata. Both give llama.cpp's tokens."""

import heapq
import json
import re
from datetime import datetime
from types import SimpleNamespace

from _gguf import open_llama, refusal
from _hub import extra, tokenizer_from_json

#: GGUF's types of token, but for the normal and the unused.
UNKNOWN, CONTROL, USER_DEFINED, BYTE = 2, 3, 4, 6
#: These end a reply, even in a file whose metadata names another token for that.
ENDINGS = ("</s>", "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>")

GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA3 = ("llama3", "llama-v3", "llama-bpe")
#: For each tokenizer.ggml.pre, the patterns that cut a text into words, one after another.
SPLITTERS = {"gpt-2": [GPT2_WORDS], "smollm": [r"\p{N}", GPT2_WORDS]}
SPLITTERS |= {name: [LLAMA3_WORDS] for name in LLAMA3}


class Tokenizer:
    """`encode` and `decode` are as in the tokenizers package.

    A subclass adds `encode_plain`, for a text without special tokens, and `piece`, a token's bytes.
    """

    def __init__(self, path, metadata, adds_bos, bos=None, eos=None):
        def setting(name, default=None):
            return metadata.get(f"tokenizer.ggml.{name}", default)

        self.path, self.template = path, metadata.get("tokenizer.chat_template")
        self.tokens = tokens = column(path, metadata, "tokens", str)
        self.types = column(path, metadata, "token_type", int, len(tokens), 1)
        self.ids = {token: index for index, token in enumerate(tokens)}
        self.bos, self.eos = setting("bos_token_id", bos), setting("eos_token_id", eos)
        self.adds_bos = setting("add_bos_token", adds_bos)
        endings = [self.ids[token] for token in ENDINGS if token in self.ids]
        named = [self.eos, setting("eot_token_id"), setting("eom_token_id")]
        for index in (self.bos, *named):
            if index is not None and not (type(index) is int and 0 <= index < len(tokens)):
                raise refusal(path, "a special token's id of", index)
        if self.adds_bos and self.bos is None:
            raise ValueError(f"{path} begins each text with a token that it does not name")
        #: The tokens that end a reply.
        self.ends = [index for index in named if index is not None] + endings
        kinds = UNKNOWN, CONTROL, USER_DEFINED
        special = [index for index, kind in enumerate(self.types) if kind in kinds] + endings
        longest_first = sorted(filter(None, {tokens[i] for i in special}), key=len, reverse=True)
        self.special = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def encode(self, text):
        ids = []
        for index, part in enumerate(self.special.split(text)):  # every other one is special
            if part:
                ids += [self.ids[part]] if index % 2 else self.encode_plain(part)
        if self.adds_bos and ids[:1] != [self.bos]:  # a chat template may have put it there
            ids.insert(0, self.bos)
        return SimpleNamespace(ids=ids)

    def decode(self, ids):
        pieces = (
            utf8(self.tokens[index]) if self.types[index] == USER_DEFINED else self.piece(index)
            for index in ids
            if self.types[index] not in (UNKNOWN, CONTROL)
        )
        return b"".join(pieces).decode(errors="replace")

    def chat(self, prompt):
        """The text that asks for a reply. The template is a stranger's, so it runs in a sandbox."""
        if not self.template:
            raise ValueError(f"{self.path} has no chat template; pass --plain")

        def raise_exception(message):
            raise ValueError(message)

        sandbox = extra("jinja2.sandbox").ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        try:
            return sandbox.from_string(self.template).render(
                messages=[{"role": "user", "content": prompt}],
                add_generation_prompt=True,
                bos_token="" if self.bos is None else self.tokens[self.bos],
                eos_token="" if self.eos is None else self.tokens[self.eos],
                raise_exception=raise_exception,
                strftime_now=datetime.now().strftime,
            )
        except Exception as error:  # a template can raise anything
            problem = f"{self.path} has a chat template that fails with {str(error)[:100]!r}"
            raise ValueError(f"{problem}; pass --plain") from None


class ByteLevelBpe(Tokenizer):
    """GPT-2's kind, which SmolLM and Llama 3 have. The tokenizers package does the merging."""

    def __init__(self, path, metadata):
        pre = metadata.get("tokenizer.ggml.pre")
        if not (isinstance(pre, str) and pre in SPLITTERS):
            raise refusal(path, "the pre-tokenizer", pre)
        super().__init__(path, metadata, adds_bos=pre in LLAMA3)
        steps = [
            {"type": "Split", "pattern": {"Regex": words}, "behavior": "Isolated", "invert": False}
            for words in SPLITTERS[pre]
        ]
        options = dict.fromkeys(("add_prefix_space", "trim_offsets", "use_regex"), False)
        steps.append({"type": "ByteLevel", **options})
        model = {"type": "BPE", "vocab": self.ids, "merges": column(path, metadata, "merges", str)}
        model["ignore_merges"] = pre in LLAMA3  # a word that is a token is taken whole
        parts = {"model": model, "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}
        try:
            self.bpe = tokenizer_from_json(json.dumps(parts))
        except Exception as error:  # tokenizers raises the base class
            raise refusal(path, "a vocabulary with the fault", str(error)) from None
        # In a token, a byte that is visible in Latin-1 is itself, and the rest are U+0100 onwards.
        visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
        others = [byte for byte in range(256) if byte not in visible]
        self.to_latin1 = dict(enumerate(others, 0x100))

    def encode_plain(self, text):
        return list(self.bpe.encode(utf8(text).decode(errors="replace")).ids)

    def piece(self, index):
        return self.tokens[index].translate(self.to_latin1).encode("latin-1", "replace")


class SentencePiece(Tokenizer):
    """The kind of Llama 2, TinyLlama and Mistral. It has scores in place of a list of merges."""

    SPACE = "\u2581"

    def __init__(self, path, metadata):
        super().__init__(path, metadata, adds_bos=True, bos=1, eos=2)
        self.scores = column(path, metadata, "scores", (float, int), len(self.tokens), 0)
        self.prefix = " " if metadata.get("tokenizer.ggml.add_space_prefix", True) else ""

    def encode_plain(self, text):
        ids = []
        for symbol in self.merge(list((self.prefix + text).replace(" ", self.SPACE))):
            names = [symbol] if symbol in self.ids else [f"<0x{x:02X}>" for x in utf8(symbol)]
            if not all(name in self.ids for name in names):
                raise ValueError(f"{self.path} has no token for {symbol!r}")
            ids += [self.ids[name] for name in names]
        return ids

    def merge(self, symbols):
        """Joins neighbours into tokens for as long as it can: the best score first, then leftmost.

        A joined symbol stays at the index of its first character, and "" takes the others' places.
        """
        queue, count = [], len(symbols)

        def offer(left):
            right = left + len(symbols[left])
            if right < count and (token := symbols[left] + symbols[right]) in self.ids:
                heapq.heappush(queue, (-self.scores[self.ids[token]], left, right, token))

        for index in range(count):
            offer(index)
        while queue:
            _, left, right, token = heapq.heappop(queue)
            if symbols[left] and symbols[right] and symbols[left] + symbols[right] == token:
                symbols[left], symbols[right] = token, ""
                offer(left)
                if left:
                    offer(next(index for index in reversed(range(left)) if symbols[index]))
        return filter(None, symbols)

    def piece(self, index):
        token = self.tokens[index]
        if self.types[index] == BYTE:  # such as <0x0A>
            return bytes.fromhex(token[3:5])
        return utf8(token.replace(self.SPACE, " "))


def utf8(text):
    """Bytes that were not UTF-8, in a file or on the command line, come back as they were."""
    return text.encode(errors="surrogateescape")


def column(path, metadata, name, kind, length=None, default=None):
    """One of the tokenizer's lists. Those of a known length may be absent."""
    key = f"tokenizer.ggml.{name}"
    values = metadata.get(key)
    if values is None and length is not None:
        return [default] * length
    fits = isinstance(values, list) and length in (None, len(values))
    if not (fits and all(isinstance(value, kind) for value in values[:1])):  # all are of one type
        raise refusal(path, key, values)
    return values


def read_gguf_tokenizer(path):
    metadata = open_llama(path).metadata
    match metadata.get("tokenizer.ggml.model"):
        case "gpt2":
            return ByteLevelBpe(path, metadata)
        case "llama":
            return SentencePiece(path, metadata)
        case other:
            raise refusal(path, "the tokenizer", other)
