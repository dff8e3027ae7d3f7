"""Digests of what made a run besides its options and images: a user's code, and weights."""

import ast
import hashlib
import importlib.machinery
import importlib.util
import inspect
import re
import site
import sys
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import CodeType
from typing import Any

from bioveil.errors import BioveilError

# Packages whose classes a config may name, and whose versions a run records instead.
_LIBRARIES = {
    "bioveil",
    "kornia",
    "lightning",
    "pytorch_lightning",
    "timm",
    "torch",
    "torchmetrics",
    "torchvision",
}
_TAKE_A_CLASS = {"class_path", "encoder", "backbone", "protection", "head", "source"}
_DOTTED = re.compile(r"([A-Za-z_][\w.]*)[.:]([A-Za-z_]\w*)")
# Code that mentions one of these can reach a definition without naming it.
_REFLECTIVE = re.compile(r"(?<![\w.])(globals|eval|exec)\(|__subclasses__|sys\.modules")
_DEFINITIONS = ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef
_FIRST_READ: dict[str, tuple[object, str]] = {}  # by module: its import, and its code back then


def own_classes(part: Any, key: str = "") -> list[str]:
    """The paths of the user's classes, anywhere in this part of a config."""
    if isinstance(part, dict):
        paths = [path for name, value in part.items() for path in own_classes(value, name)]
        return list(dict.fromkeys(paths))
    if isinstance(part, list | tuple):
        return list(dict.fromkeys(path for value in part for path in own_classes(value, key)))
    match = _DOTTED.fullmatch(part) if isinstance(part, str) else None
    if match is None or not (key in _TAKE_A_CLASS or match[2][0].isupper()):
        return []
    module = match[1]
    exists = module in sys.modules or _file_of(module)
    return [part] if exists and not _is_library(module) else []


def own_code(part: Any) -> dict[str, str]:
    """For each of the user's classes in `part`, a digest of the code that it can run.

    That is what the class uses of its own file, and all of each of the user's modules that it
    imports, directly or not. Comments, docstrings and layout do not count.
    """
    return {path: _digest(repr(sorted(_code_of(path).values()))) for path in own_classes(part)}


def require_imported_as_written(part: Any) -> None:
    """A process that has imported a file before it was edited would record code it never ran."""
    for path in own_classes(part):
        for module in _code_of(path):
            file = _file_of(module)
            if file and module in sys.modules and _FIRST_READ[module][1] != _code_in(file):
                raise BioveilError(
                    f"{file} has changed since this process imported it. Restart Python, or "
                    "reload the module."
                )


def file_digest(path: Path) -> str:
    status = path.stat()
    return _file_digest(path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@cache
def _file_digest(path: Path, *_version: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _code_of(path: str) -> dict[str, str]:
    """By module."""
    root, _, name = path.replace(":", ".").rpartition(".")
    if _file_of(root) is None:  # as in a notebook
        return {root: _bytecode(getattr(sys.modules.get(root), name, None))}
    code: dict[str, str] = {}
    waiting = [root]
    while waiting:
        module = waiting.pop()
        file = _file_of(module)
        if file is None:
            continue
        whole = _code_in(file)
        _note_import(module, whole)
        # Another module that imports the class's own may use any of it.
        first = module == root and root not in code
        if code.get(module) == whole:
            continue
        if file.suffix != ".py":
            code[module] = whole
            continue
        statements = _used_by(name, ast.parse(whole)) if first else ast.parse(whole).body
        code[module] = "\n".join(map(ast.unparse, statements)) if first else whole
        package = module if file.stem == "__init__" else module.rpartition(".")[0]
        imported = [*_imports(statements, package), module.rpartition(".")[0]]
        waiting += [other for other in imported if _is_users(other, root)]
    return code


def _note_import(module: str, code: str) -> None:
    loaded = sys.modules.get(module)
    this_import = getattr(loaded, "__spec__", None) or loaded  # a reload replaces the spec
    if loaded and _FIRST_READ.get(module, (None,))[0] is not this_import:
        _FIRST_READ[module] = this_import, code


def _code_in(file: Path) -> str:
    """Without comments and docstrings. Of a compiled module, its digest."""
    if file.suffix != ".py":
        return file_digest(file)
    try:
        tree = ast.parse(file.read_bytes(), file)
    except (SyntaxError, ValueError) as error:
        raise BioveilError(f"{file} is not valid Python: {error}.") from error
    for node in ast.walk(tree):
        if isinstance(node, (ast.Module, *_DEFINITIONS)) and ast.get_docstring(node) is not None:
            node.body = node.body[1:] or [ast.Pass()]
    return ast.unparse(tree)


def _used_by(name: str, tree: ast.Module) -> list[ast.stmt]:
    """The module's statements, without the definitions that neither `name` nor its body reaches.

    So a second method in the same file leaves the first one's runs valid.
    """
    defining: dict[str, list[ast.stmt]] = defaultdict(list)
    waiting = []
    for statement in tree.body:
        names = _only_defines(statement)
        if names is None:
            waiting.append(statement)
        for defined in names or ():
            defining[defined].append(statement)
    waiting += defining.pop(name, [])
    used = set()
    while waiting:
        statement = waiting.pop()
        used.add(statement)
        text = ast.unparse(statement)
        if _REFLECTIVE.search(text):
            return tree.body
        for word in re.findall(r"\w+", text):
            waiting += defining.pop(word, [])
    return [statement for statement in tree.body if statement in used]


def _only_defines(statement: ast.stmt) -> list[str] | None:
    """The names that it binds, or None if importing the module may make it do more than that."""
    if isinstance(statement, _DEFINITIONS):
        plain = all("dataclass" in ast.unparse(mark) for mark in statement.decorator_list)
        return [statement.name] if plain else None
    if isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'":
        names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
        return [node.id for node in names if isinstance(node.ctx, ast.Store)]
    if isinstance(statement, ast.Import | ast.ImportFrom):
        bound = [(alias.asname or alias.name).partition(".")[0] for alias in statement.names]
        relative = isinstance(statement, ast.ImportFrom) and statement.level
        if not relative and "*" not in bound and all(map(_is_library, _imports([statement], ""))):
            return bound
    return None


def _imports(statements: list[ast.stmt], package: str) -> Iterator[str]:
    """The names that may be modules, of imports at any depth and of `import_module("name")`."""
    for node in (node for statement in statements for node in ast.walk(statement)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            above = package.rsplit(".", node.level - 1)[0] if node.level else ""
            module = ".".join(filter(None, [above, node.module]))
            yield module
            yield from (f"{module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            yield from (str(given.value) for given in node.args if isinstance(given, ast.Constant))


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES | sys.stdlib_module_names - {"__main__"}


def _is_users(module: str, root: str) -> bool:
    """Whether it is in the package of the user's class, or was not installed as a library."""
    if _is_library(module):
        return False
    if module.partition(".")[0] == root.partition(".")[0]:
        return True
    file = _file_of(module)
    installed = *site.getsitepackages(), site.getusersitepackages()
    return file is not None and not any(map(file.is_relative_to, installed))


def _file_of(module: str) -> Path | None:
    """Found without running any code."""
    if module in sys.modules:
        origin = getattr(sys.modules[module], "__file__", None)
    else:
        top, *below = module.split(".")
        try:
            spec = importlib.util.find_spec(top)
        except (ImportError, ValueError):
            return None
        for name in below:
            places = list(spec.submodule_search_locations or []) if spec else []
            spec = importlib.machinery.PathFinder.find_spec(name, places)
        origin = spec.origin if spec else None
    return Path(origin) if origin and Path(origin).is_file() else None


def _bytecode(part: Any) -> str:
    """Stands for the source of a class that has no file."""
    if isinstance(part, type):
        classes = [kind for kind in part.__mro__ if not _is_library(kind.__module__)]
        members = (item for kind in classes for item in vars(kind).items() if item[0] != "__doc__")
        return repr([(name, _bytecode(value)) for name, value in members])
    if inspect.isfunction(part):
        return _bytecode(part.__code__)
    if isinstance(part, CodeType):
        return repr([part.co_code, part.co_names, *map(_bytecode, part.co_consts)])
    return repr(part) if isinstance(part, str | int | float | tuple) else ""


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]
