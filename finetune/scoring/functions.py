"""Loads a reward function, calls it with the keywords that it takes, and checks what it returns."""

import importlib.util
import inspect
import math
import numbers
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping, Set
from contextlib import suppress
from decimal import Decimal
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from finetune.errors import UserError, brief, counted, did_you_mean
from finetune.scoring.protocol import Load
from finetune.scoring.shipped import SHIPPED

_MESSAGE_CHARACTERS = 500
_RETURN = "Return a list with a finite number for each completion, or None where the reward does not apply."


class Misuse(Exception):
    """A reward is not what it must be. The message is the rest of a sentence that begins with the reward's name."""


class RewardFunction:
    """A user's function or a shipped reward, with what its signature asks for."""

    def __init__(self, source: Load) -> None:
        self.file, self._name = source.file, source.name
        self._function: Callable[..., Any]
        self._function = _find(self.file, source.function) if self.file else SHIPPED[source.function](**source.options)
        parameters = _parameters(self._function)
        named = [each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
        self._takes_all = any(each.kind == each.VAR_KEYWORD for each in parameters)
        self._names = {each.name for each in named}
        self.required = [each.name for each in named if each.default is each.empty]

    def __call__(self, keywords: dict[str, Any]) -> Any:
        """Call the function. A parameter that is none of the keywords is a column that this row lacks."""
        absent = {name: [None] * len(keywords["completions"]) for name in self.required}
        step = keywords["trainer_state"].global_step
        loggers = {
            "log_metric": lambda name, value: print(f"step {step}, reward {self._name}: {name} = {value}"),
            "log_extra": lambda column, values: None,
        }
        offered = absent | keywords | loggers
        return self._function(**{name: offered[name] for name in offered if self._takes_all or name in self._names})


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """Return a function's parameters. A decorator that only passes on `*args` and `**kwargs` is looked through."""
    outer = list(inspect.signature(function, follow_wrapped=False).parameters.values())
    if all(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in outer):
        return list(inspect.signature(function).parameters.values())
    return outer


def _find(file: Path, name: str) -> Callable[..., Any]:
    module = _import(file)
    if not hasattr(module, name):
        found = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise Misuse(f"is not in {file}.{did_you_mean(name, found)} Name a function at the top level of that file.")
    function = getattr(module, name)
    if inspect.isclass(function):
        raise Misuse(f"is a class. Add `my_reward = {name}()` to its file, and name my_reward.")
    if not callable(function):
        raise Misuse(f"is {brief(function)}, which cannot be called. Name a function.")
    return function


@cache
def _import(file: Path) -> ModuleType:
    """Import a file once, with its folder first on the path as if it were a script, so that it finds its neighbours."""
    if str(file.parent) not in sys.path[:1]:
        sys.path.insert(0, str(file.parent))
    name = file.stem
    if name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == str(file):
            return sys.modules[name]
        # A file such as `math.py` must not replace the module of that name.
        name = f"reward_file_{name}"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def checked_scores(result: Any, count: int) -> list[float | None]:
    """Return a function's result as plain numbers, or raise `Misuse` unless it has a score for each of the replies."""
    if hasattr(result, "tolist"):
        result = result.tolist()
    if not isinstance(result, Iterable) or isinstance(result, str | bytes | Mapping | Set):
        raise Misuse(f"returned {brief(result)}, which is not a list. {_RETURN}")
    values = list(result)
    if len(values) != count:
        raise Misuse(f"returned {counted(len(values), 'score')} for {counted(count, 'completion')}. {_RETURN}")
    return [_score(value, number) for number, value in enumerate(values, 1)]


def _score(value: Any, number: int) -> float | None:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list) and len(value) == 1:
        # A reward model's output has the shape [completions, 1].
        value = value[0]
    if value is None:
        return None
    with suppress(OverflowError):
        if isinstance(value, numbers.Real | Decimal) and math.isfinite(value):
            return float(value)
    raise Misuse(f"returned {brief(value)} for completion {number}. {_RETURN}")


def describe_failure(error: BaseException, file: Path | None) -> str:
    """Return what went wrong, with the user's line, and print the whole traceback to the rank's log."""
    if isinstance(error, Misuse):
        return str(error)
    traceback.print_exception(error)
    if file is None and isinstance(error, UserError):
        return f"cannot use the row: {error}"
    frames = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    own = [(name, line) for name, line in frames if file and _is_users(Path(name), file)]
    where = " at {}:{}".format(*own[-1]) if own else ""
    if isinstance(error, SystemExit):
        return f"called sys.exit({brief(error.code)}){where}. Return a score instead."
    message = str(error)[:_MESSAGE_CHARACTERS].rstrip(". \n")
    if isinstance(error, SyntaxError) and not own:
        where, message = f" at {error.filename}:{error.lineno}", error.msg
    fix = "Correct the function or the row. The rank's log has the traceback."
    return f"raised {type(error).__name__}{where}{': ' if message else ''}{message}. {fix}"


def _is_users(path: Path, file: Path) -> bool:
    """Tell a reward's file and its neighbours from libraries, which may be installed under the same folder."""
    libraries = (Path(__file__).parents[1], Path(inspect.__file__).parent)
    is_library = "site-packages" in path.parts or any(map(path.is_relative_to, libraries))
    return path == file or (path.is_relative_to(file.parent) and not is_library)
