import json

from fp4rl.cli import main


def status(*arguments):
    try:
        return main(list(map(str, arguments)))
    except SystemExit as stop:
        return stop.code


def results(folder, *arguments, expected=0):
    """What a command writes with --json."""
    assert status(*arguments, "--json", folder / "results.json") == expected
    return json.loads((folder / "results.json").read_text())


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
