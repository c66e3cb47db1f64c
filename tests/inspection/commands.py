"""Run the command line in this process."""

import json

from shardstream_cli.main import app
from typer.testing import CliRunner

MARKUP = '<script>alert(1)</script><img src=x onerror=alert(2)>"[bold red]'
ESCAPES = "\x1b[2J\x1b]0;title\x07\x9b\u202e\r"


def run(*words, code=0):
    result = CliRunner().invoke(app, [str(word) for word in words], env={"COLUMNS": "80"})
    assert result.exit_code == code, result.output
    assert "unexpected" not in result.stderr
    return result


def text(*words, code=0):
    """The output with its wrapped lines joined."""
    return " ".join(run(*words, code=code).output.split())


def as_json(*words, code=0):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(run(*words, "--json", code=code).stdout, parse_constant=refuse)


def option_flags(options):
    return [word for key, value in options.items() for word in ("--storage-option", f"{key}={value}")]


def write(folder, records, format="parquet", **options):
    from shardstream import ShardWriter

    with ShardWriter(folder, format=format, **options) as writer:
        for record in records:
            writer.write(record)
    return str(folder)
