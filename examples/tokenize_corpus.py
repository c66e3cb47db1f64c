"""Tokenise a text corpus, and pack it into sequences of one length for language-model training.

    pip install tokenizers
    python examples/tokenize_corpus.py corpus/ tokens --tokenizer openai-community/gpt2 --length 1024

The corpus is text files (a document a line), or JSON Lines or Parquet with a `text` column. The tokenizer is a name on
the Hugging Face Hub or a tokenizer.json file.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import shardstream


def open_tokenizer(definition):
    """A document is never cut short or padded, whatever the tokenizer's file asks for."""
    tokenizer = Tokenizer.from_str(json.dumps(json.loads(definition) | {"truncation": None, "padding": None}))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # tokenizers 1.0 added this step


class Pack:
    """Joins documents with an end token between them, and cuts the stream into sequences."""

    def __init__(self, tokenizer="openai-community/gpt2", length=1024, end_token="<|endoftext|>"):
        # Held as text, so that the object travels to workers whole and a changed tokenizer is noticed on a rerun.
        load = Tokenizer.from_file if Path(tokenizer).is_file() else Tokenizer.from_pretrained
        self.definition, self.length = load(tokenizer).to_str(), length
        self.end = open_tokenizer(self.definition).token_to_id(end_token)
        if self.end is None:
            raise ValueError(f"the tokenizer has no token {end_token!r}; name its end token with --end-token")
        self._tokenizer = None
        self._waiting = []

    def __call__(self, record):
        if self._tokenizer is None:
            self._tokenizer = open_tokenizer(self.definition)
        self._waiting += [*self._tokenizer.encode(record["text"], add_special_tokens=False).ids, self.end]
        whole = len(self._waiting) // self.length * self.length
        ready, self._waiting = self._waiting[:whole], self._waiting[whole:]
        return [{"tokens": row, "length": self.length} for row in np.array(ready, np.int32).reshape(-1, self.length)]

    def flush(self):
        """Called at the end of each task. The last sequence is padded, and `length` says where the padding starts."""
        rest, self._waiting = self._waiting, []
        if rest:
            yield {"tokens": np.array(rest + [self.end] * (self.length - len(rest)), np.int32), "length": len(rest)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus")
    parser.add_argument("out")
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--end-token", default="<|endoftext|>")
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--format", default="parquet")
    parser.add_argument("--workers", type=int)
    args = parser.parse_args()
    try:
        result = shardstream.build(
            args.corpus,
            args.out,
            args.format,
            transform=Pack(args.tokenizer, args.length, args.end_token),
            schema={"tokens": f"int32[{args.length}]", "length": "int32"},
            workers=args.workers,
        )
    except (shardstream.ShardstreamError, ValueError) as error:
        raise SystemExit(f"error: {error}") from None
    print(f"{result.records:,} sequences of {args.length} tokens in {result.url}")


if __name__ == "__main__":
    main()
