"""Python callables as models and tools, and the code hashes that keep versions of user code apart."""

import ast
import asyncio
import dis
import hashlib
import inspect
import re
import sys
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from importlib.util import resolve_name
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType
from typing import Any, ClassVar

from pydantic import PositiveInt

from tot_bench.core import Backend, Completion, OfflineBackend, Request, RequestFailed, Settings, UserError
from tot_bench.core.request import ToolCall

from .rate_limit import AdaptiveConcurrencyLimiter
from .timing import record_duration, time_sample

TextFunction = Callable[[str], Any]  # returns text, or an awaitable of it

DEFAULT_ASYNC_CONCURRENCY = 32
MAX_OBSERVATION_CHARS = 4_000
LITERAL_TYPES = (str, bytes, int, float, PurePath, type(None))


class FunctionCaller:
    """Calls a function with a concurrency limit. A synchronous one runs in a thread, by default one call at a time."""

    def __init__(self, function: Callable[..., Any], concurrency: int | None = None) -> None:
        self._function = function
        self._is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        self._limiter = AdaptiveConcurrencyLimiter(concurrency or (DEFAULT_ASYNC_CONCURRENCY if self._is_async else 1))

    async def __call__(self, *texts: str) -> Any:
        await self._limiter.acquire()
        started_at = time.monotonic()
        try:
            result = self._function(*texts) if self._is_async else await asyncio.to_thread(self._function, *texts)
            return await result if isinstance(result, Awaitable) else result
        finally:
            record_duration(time.monotonic() - started_at)
            self._limiter.release()


class Function(Backend):
    """A backend that calls `function` once per sample. It is not cached, since its behaviour can change undetected."""

    cached: ClassVar[bool] = False

    function: TextFunction
    name: str | None = None
    concurrency: PositiveInt | None = None

    @property
    def label(self) -> str:
        return self.name or get_function_name(self.function)

    @property
    def supports_prefill(self) -> bool:
        return True  # the prompt ends with it

    def identity(self) -> Mapping[str, Any]:
        return {"backend": "function", "function": id(self.function)}

    async def complete(self, request: Request) -> Sequence[Completion]:
        samples = (time_sample(self._generate_sample(request.prompt)) for _ in request.draws)
        completions = []
        for outcome in await asyncio.gather(*samples, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome
            completions.append(outcome)
        return completions

    async def _generate_sample(self, prompt: str) -> Completion:
        try:
            text = await self._caller(prompt)
        except Exception as error:
            raise RequestFailed(f"{self.label} raised {type(error).__name__}: {error}") from error
        if not isinstance(text, str):
            raise UserError(f"A model must return text, but {self.label} returned {type(text).__name__}.")
        return Completion(text, separate=True)

    @cached_property
    def _caller(self) -> FunctionCaller:
        return FunctionCaller(self.function, self.concurrency)


def get_function_name(function: Callable[..., Any]) -> str:
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


class Toolbox:
    """The tools of a search. Each takes one string, and its result or exception becomes an observation."""

    def __init__(self, tools: Sequence[TextFunction] | Mapping[str, TextFunction]) -> None:
        functions = tools.values() if isinstance(tools, Mapping) else tools
        if not isinstance(functions, Collection) or not all(map(callable, functions)):
            raise UserError("tools must be a list of functions, or a dict of functions by name.")
        tools_by_name = dict(tools) if isinstance(tools, Mapping) else {get_function_name(tool): tool for tool in tools}
        if len(tools_by_name) < len(tools) or "lambda" in tools_by_name:
            raise UserError("Tool names must be unique, and a lambda has no name. Pass tools={'name': function}.")
        self.descriptions = {
            name: " ".join((inspect.getdoc(tool) or name).partition("\n\n")[0].split())
            for name, tool in tools_by_name.items()
        }
        code = {name: compute_code_hash(tool) for name, tool in tools_by_name.items()}
        self._cached_backend = CachedToolBackend(toolbox=self, code=code)
        self._uncached_backend = UncachedToolBackend(toolbox=self, code=code)
        self._callers = {name: FunctionCaller(tool) for name, tool in tools_by_name.items()}

    async def complete(self, request: Request) -> Sequence[Completion]:
        name, argument = request.get_subject_as(ToolCall)
        observation = await self._call_tool(name, argument)
        # Tools are not metered. One prompt token prevents the count from being estimated.
        return [Completion(observation[:MAX_OBSERVATION_CHARS], prompt_tokens=1)]

    def get_backend(self, model: Backend) -> Backend:
        """Return the backend of the tools. It is cached if `model` is, because later prompts contain observations."""
        is_cached = model.cached and not isinstance(model, OfflineBackend)
        return self._cached_backend if is_cached else self._uncached_backend

    async def _call_tool(self, name: str, argument: str) -> str:
        if name not in self._callers:
            return f"There is no such tool. The tools are: {', '.join(self._callers)}."
        try:
            return str(await self._callers[name](argument))
        except Exception as error:
            return f"{type(error).__name__}: {error}"


class CachedToolBackend(Backend):
    free: ClassVar[bool] = True
    default_max_tokens: ClassVar[int] = 1  # tools generate no tokens

    toolbox: Any
    code: dict[str, str]  # the hash of each tool, so that an edit invalidates its cached observations

    def identity(self) -> Mapping[str, Any]:
        return {"backend": "tools", "code": self.code, "stored": self.cached}

    async def complete(self, request: Request) -> Sequence[Completion]:
        toolbox: Toolbox = self.toolbox
        return await toolbox.complete(request)


class UncachedToolBackend(CachedToolBackend):
    cached: ClassVar[bool] = False


def compute_code_hash(function: Callable[..., Any]) -> str:
    """Hash the bytecode of `function` and the strings, numbers and paths bound to it, identically in every process.

    The functions it calls, global variables and mutable data are excluded.
    """
    return hashlib.sha256(repr(_collect_hash_inputs(function)).encode()).hexdigest()


def _collect_hash_inputs(function: Any) -> list[Any]:
    function = inspect.unwrap(function)
    if isinstance(function, partial):
        keywords = tuple(sorted(function.keywords.items()))
        return [_collect_hash_inputs(function.func), _serialize_value(function.args), _serialize_value(keywords)]
    owner = getattr(function, "__self__", function)  # the instance of a method, or a callable object
    attributes = () if inspect.isroutine(owner) or inspect.ismodule(owner) else getattr(owner, "__dict__", {}).items()
    bound = [pair for pair in attributes if not pair[0].startswith("_")]
    body = function if hasattr(function, "__code__") else type(function).__call__
    if not hasattr(body, "__code__"):
        return [get_function_name(function)]
    for cell in body.__closure__ or ():
        with suppress(ValueError):  # the variable has no value yet
            bound.append(cell.cell_contents)
    return [_serialize_value((body.__code__, body.__defaults__, tuple((body.__kwdefaults__ or {}).items()), *bound))]


def _serialize_value(value: Any) -> Any:
    if isinstance(value, CodeType):
        return [value.co_code.hex(), value.co_names, _serialize_value(value.co_consts)]
    if isinstance(value, tuple):
        return list(map(_serialize_value, value))
    if isinstance(value, frozenset):
        return sorted(repr(_serialize_value(item)) for item in value)
    return repr(value) if isinstance(value, LITERAL_TYPES) else type(value).__name__


def hash_user_code(settings: Settings) -> str | None:
    """Hash the user's classes and functions in `settings`, and those they refer to. None if there are none.

    Comments, docstrings, the source directory and the code of tot_bench and of other libraries are excluded.
    """
    walker = _CodeWalker(type(settings).__module__.partition(".")[0])
    walker.visit(settings)
    text = repr(walker.parts)
    for directory in sorted(walker.directories, key=len, reverse=True):  # paths derived from __file__
        text = text.replace(directory, "")
    return hashlib.sha256(text.encode()).hexdigest()[:16] if walker.parts else None


class _CodeWalker:
    def __init__(self, package: str) -> None:
        self.parts: list[Any] = []
        self.directories: set[str] = set()  # of the user's modules
        self._package = package  # counts as user code even if it is installed
        self._visited: dict[int, Any] = {}  # holding each object keeps its id from being reused
        self._visited_names: set[tuple[str, str]] = set()

    def visit(self, value: Any) -> None:
        if isinstance(value, (*LITERAL_TYPES, frozenset)):
            self.parts.append(_serialize_value(value))
        elif isinstance(value, re.Pattern):
            self.parts.append((value.pattern, value.flags))
        elif isinstance(value, tuple):
            for item in value:
                self.visit(item)
        elif id(value) not in self._visited:
            self._visited[id(value)] = value
            self._visit_object(value)

    def _visit_object(self, value: Any) -> None:
        match value:
            case Settings():  # its other field values are recorded as settings
                fields = [getattr(value, name) for name in sorted(type(value).model_fields)]
                self.visit((type(value), *(item for item in fields if callable(item) or isinstance(item, Settings))))
            case type():
                for base in (base for base in value.__mro__ if self._is_user_module(base.__module__)):
                    self._visit_members(vars(base))
                    # The values of fields are recorded as settings, so their defaults are excluded.
                    names = sorted({*vars(base), *getattr(base, "__private_attributes__", ())})
                    names = [name for name in names if name not in getattr(base, "model_fields", ())]
                    self._visit_source(base.__module__, [f"{base.__qualname__}.{name}" for name in names])
            case FunctionType() if self._is_user_module(value.__globals__.get("__name__", "")):
                self._visit_function(value)
            case MethodType():
                self.visit((value.__func__, value.__self__))
            case partial():
                self.visit((value.func, value.args, *sorted(value.keywords.items())))
            case property():
                self.visit(value.fget)
            case cached_property():
                self.visit(value.func)
            case _ if self._is_user_module(type(value).__module__):
                self.visit(type(value))
                attributes = getattr(value, "__dict__", {})
                self._visit_members({name: item for name, item in attributes.items() if not name.startswith("_")})
            case _ if inspect.getattr_static(value, "__wrapped__", None):  # a decorator, such as classmethod or cache
                self.visit(value.__wrapped__)

    def _visit_members(self, members: Mapping[str, Any]) -> None:
        """Visit named values. A list, dict or set counts only under an upper-case name, as others may be state."""
        for name, member in sorted(members.items()):
            if name.startswith("__") and not isinstance(member, FunctionType):
                continue
            part_count = len(self.parts)
            self.visit(_freeze(member) if name.isupper() else member)
            if len(self.parts) > part_count:
                self.parts.append(name)

    def _visit_function(self, function: FunctionType) -> None:
        instructions = list(_read_instructions(function.__code__))
        self.parts += [(opname, _serialize_value(argument)) for opname, argument in instructions]
        self.visit((function.__defaults__, *(function.__kwdefaults__ or {}).items()))
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # the variable has no value yet
                self.visit(cell.cell_contents)
        namespace = function.__globals__
        loaded = {
            name: namespace[name] for opname, name in instructions if opname == "LOAD_GLOBAL" and name in namespace
        }
        self._visit_members(loaded)
        self._visit_source(namespace.get("__name__", ""), [function.__code__.co_qualname, *sorted(loaded)])
        arguments = [argument for _, argument in instructions]
        for _, module in sorted(loaded.items()):
            if inspect.ismodule(module) and self._is_user_module(module.__name__):
                members = {name: item for name, item in vars(module).items() if name in arguments}
                self._visit_members(members)
                self._visit_source(module.__name__, sorted(members))

    def _visit_source(self, module_name: str, names: Sequence[str]) -> None:
        """Add the source that initializes each of `names`. Unlike values, it covers all types and no run-time state."""
        module = sys.modules.get(module_name)
        if module is None or not self._is_user_module(module_name):
            return
        try:
            initializers = _parse_initializers(inspect.getsource(module))
        except (OSError, TypeError, SyntaxError):  # no source file, as in a notebook
            return
        for name in names:
            if (module_name, name) in self._visited_names:
                continue
            self._visited_names.add((module_name, name))
            for node in initializers.get(name, ()):
                if isinstance(node, ast.ImportFrom):
                    with suppress(ImportError):
                        origin = resolve_name("." * node.level + (node.module or ""), module.__package__)
                        self._visit_source(origin, [alias.name for alias in node.names])
                    continue
                self.parts.append(ast.dump(node))
                referenced = sorted({child.id for child in ast.walk(node) if isinstance(child, ast.Name)})
                self.visit(tuple(value for key in referenced if callable(value := vars(module).get(key))))
                self._visit_source(module_name, referenced)

    def _is_user_module(self, name: str) -> bool:
        package = name.partition(".")[0]
        if package == "tot_bench" or package in sys.stdlib_module_names:
            return False
        path = getattr(sys.modules.get(name), "__file__", None) or ""
        if package != self._package and re.search(r"(site|dist)-packages", path):
            return False
        if (directory := PurePath(path).parent).name:
            self.directories.add(str(directory))
        return True


@lru_cache
def _parse_initializers(source: str) -> dict[str, list[ast.AST]]:
    """Map each qualified name in a module to its assignments and imports, or for a function to its defaults."""
    initializers: defaultdict[str, list[ast.AST]] = defaultdict(list)

    def collect_nodes(parent: ast.AST, prefix: str) -> None:
        for node in ast.iter_child_nodes(parent):
            match node:
                case ast.Assign() | ast.AnnAssign() | ast.AugAssign():
                    targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                    for child in (child for target in targets for child in ast.walk(target)):
                        if isinstance(child, ast.Name):
                            initializers[prefix + child.id].append(node)
                case ast.ImportFrom():
                    for alias in node.names:
                        single_import = ast.ImportFrom(node.module, [alias], node.level)
                        initializers[prefix + (alias.asname or alias.name)].append(single_import)
                case ast.FunctionDef() | ast.AsyncFunctionDef():
                    initializers[prefix + node.name] += filter(None, [*node.args.defaults, *node.args.kw_defaults])
                case ast.ClassDef():
                    collect_nodes(node, f"{prefix}{node.name}.")
                case _:
                    collect_nodes(node, prefix)

    collect_nodes(ast.parse(source), "")
    return initializers


def _freeze(value: Any) -> Any:
    if isinstance(value, list | tuple | dict):
        return tuple(map(_freeze, value.items() if isinstance(value, dict) else value))
    return frozenset(value) if isinstance(value, set) else value


def _read_instructions(code: CodeType) -> Iterator[tuple[str, Any]]:
    """Yield each opcode name with its argument, including those of nested functions."""
    for instruction in dis.get_instructions(code):
        argument = code.co_consts[instruction.arg or 0] if instruction.opcode in dis.hasconst else instruction.argval
        yield from _read_instructions(argument) if isinstance(argument, CodeType) else [(instruction.opname, argument)]
