"""Reading the manual's pages, and running their code blocks.

A page runs from top to bottom in an empty directory, so it must create the data that it uses.

- A `python` block is executed, and each line of an `sh` block is run.
- A block whose first line is a comment with a path, such as `# quorum.py`, is written to that file.
- A `text` block shows what the preceding block prints. If its first line is `...`, it is an excerpt.
- A command that a test cannot run is checked as far as is cheap: see `CommandRunner.run_line`.
"""

import io
import json
import re
import shlex
import sys
import tomllib
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import pandas as pd
import pytest
from sklearn.datasets import make_classification

import dynens
from benchmarks.__main__ import build_suite_parser
from dynens import cli

ROOT = Path(__file__).parents[2]
PAGES = sorted(str(page.relative_to(ROOT)) for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
FILE_COMMENT = re.compile(r"# ([\w/]+\.(?:py|yaml))\n")


def read_project_file(path):
    return (ROOT / path).read_text(encoding="utf-8")


def run_page(page, runner):
    """Run the page's blocks. Return its variables, and each `text` block with the output that it shows."""
    if page == "README.md":
        write_readme_inputs()
    variables = {"dynens": dynens}
    output_pairs = []
    output = ""
    for language, code in CODE_BLOCK.findall(read_project_file(page)):
        file_comment = FILE_COMMENT.match(code)
        if file_comment:
            path = Path(file_comment[1])
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(code, encoding="utf-8")
        elif language == "python":
            exec(compile(code, page, "exec"), variables)
            output = runner.capsys.readouterr().out
        elif language == "sh":
            output = "".join(runner.run_line(line) for line in code.replace("\\\n", "").splitlines())
        else:
            assert language == "text", f"No test reads this block:\n{code}"
            output_pairs.append((code, output))
    return variables, output_pairs


def write_readme_inputs():
    """Write the files that the README assumes its reader has."""
    X, y = make_classification(120, 5, class_sep=2, random_state=0)
    features = pd.DataFrame(X).add_prefix("x")
    features.assign(left=y).to_csv("churn.csv", index=False)
    features.to_csv("new.csv", index=False)


def assert_better_than_chance(scores):
    if "r2" in scores:
        assert scores["r2"]["mean"] > 0.2
    else:
        assert scores["auc"]["mean"] > 0.6


@dataclass
class CommandRunner:
    """Runs shell lines in this process. With `shorten`, runs use one seed and less synthetic data."""

    capsys: pytest.CaptureFixture
    shorten: bool

    def run_line(self, line):
        """Run or check one command, and return its output."""
        line = line.removeprefix("PYTHONPATH=. ").replace("python train.py", "dynens train")
        match shlex.split(line, comments=True):
            case ["dynens", "train", *arguments]:
                return self.run_train(arguments)
            case ["dynens", "predict", model, input_path, *options]:
                output = self.run_dynens(["predict", model, input_path, *options])
                source = options[options.index("-o") + 1] if "-o" in options else io.StringIO(output)
                assert pd.read_csv(source).prediction.count() == len(pd.read_csv(input_path))
                return output
            case ["dynens", *arguments]:
                output = self.run_dynens(arguments)
                assert output
                return output
            case ["head", count_option, path]:
                lines = Path(path).read_text(encoding="utf-8").splitlines(keepends=True)
                return "".join(lines[: int(count_option.removeprefix("-"))])
            case ["make", target]:
                assert f"\n{target}:" in read_project_file("Makefile")
            case ["pip", "install", requirement]:
                project = tomllib.loads(read_project_file("pyproject.toml"))["project"]
                assert set(re.findall(r"\w+", requirement)) <= set(project["optional-dependencies"])
            case ["python", "-m", "benchmarks", "table" | "--help" | "SUITE", *_]:
                pass  # tests/test_benchmarks.py runs these
            case ["python", "-m", "benchmarks", suite, *arguments]:
                parser = build_suite_parser(suite, import_module(f"benchmarks.suites.{suite}"))
                parser.parse_args(["." if argument == "DIRECTORY" else argument for argument in arguments])
            case ["source", ".venv/bin/activate"] | []:
                pass
            case _:
                pytest.fail(f"No test runs this command: {line}")
        return ""

    def run_dynens(self, arguments):
        sys.argv = ["dynens", *arguments]
        cli.main()
        return self.capsys.readouterr().out

    def run_train(self, arguments):
        if "hydra/launcher=slurm" in arguments:  # there is no cluster, so only compose the first job's config
            arguments = [argument.split(",")[0] for argument in arguments if argument != "-m"]
            arguments += ["--cfg", "job"]
        if "--cfg" in arguments:
            output = self.run_dynens(["train", *arguments])
            assert "_target_" in output
            return output

        if self.shorten:
            arguments = [re.sub(r"^(seed=\d+),.*", r"\1", argument) for argument in arguments]
            selects_data = any(argument.startswith(("data=", "--config-name")) for argument in arguments)
            if not selects_data:
                arguments.append("data.rows=400")
        previous_paths = set(Path().rglob("metrics.json"))
        output = self.run_dynens(["train", *arguments, "n_jobs=1"])
        new_paths = set(Path().rglob("metrics.json")) - previous_paths
        assert new_paths
        for path in new_paths:
            metrics = json.loads(path.read_text(encoding="utf-8"))
            assert_better_than_chance(metrics["models"][metrics["method"]])
        return output
