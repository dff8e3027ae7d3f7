"""Digests of the code behind a user's own classes."""

import ast
import hashlib
import importlib.machinery
import importlib.util
import inspect
import re
import site
import sys
import sysconfig
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from bioveil import files
from bioveil.errors import BioveilError

# Packages whose classes a config may name, and whose versions a run records instead.
_LIBRARIES = re.compile(r"(bioveil|kornia|lightning|timm|torch|torchmetrics|torchvision)\b")
_TAKE_A_CLASS = "class_path", "encoder", "backbone", "protection", "head", "source"
_TAKE_A_RUN = "source", "judge", "attacker"
_DOTTED = re.compile(r"([A-Za-z_][\w.]*)[.:]([A-Za-z_]\w*)")
_MAY_HAVE_A_DOCSTRING = ast.Module, ast.ClassDef, ast.FunctionDef
_AS_IMPORTED: dict[Path, tuple[object, str]] = {}  # by file: its import, and its code back then


def own_classes(part: Any, key: str = "") -> list[str]:
    """The paths of the user's classes, anywhere in this part of a config."""
    if isinstance(part, dict):
        return [path for name, value in part.items() for path in own_classes(value, name)]
    if isinstance(part, list | tuple):
        return [path for value in part for path in own_classes(value, key)]
    if key in _TAKE_A_RUN and isinstance(part, str):
        with suppress(BioveilError, OSError):  # unless it is a run or a checkpoint of ours
            saved = files.read_checkpoint(files.checkpoint_of(part), "", mmap=True)
            return own_classes([saved.get("bioveil_class"), saved.get("hyper_parameters")])
    match = _DOTTED.fullmatch(part) if isinstance(part, str) else None
    if not match or _LIBRARIES.match(part) or not (key in _TAKE_A_CLASS or match[2][0].isupper()):
        return []
    return [part] if match[1] in sys.modules or _file_of(match[1]) else []


def own_code(part: Any, as_imported: bool = False) -> dict[str, str]:
    """For each of the user's classes in `part`, a digest of the code that it can run.

    That is its file without the classes that it does not use, and each of the user's modules that
    it imports, directly or not. Comments, docstrings and layout do not count. With `as_imported`,
    a file that was edited after this process imported it is refused, since the edit would not run.
    """
    digests = {}
    for path in own_classes(part):
        module, _, name = path.replace(":", ".").rpartition(".")
        modules = _modules_from(module)
        code = {other: ast.unparse(_parsed(file)) for other, file in modules.items()}
        for other, file in modules.items():
            if _is_stale(other, file, code[other]) and as_imported:
                raise BioveilError(f"{file} has changed since it was imported. Reload the module.")
        if module in code:
            code[module] = _without_unused(code[module], " ".join([name, *code.values()]))
        text = repr(sorted(code.values()) or _bytecode(getattr(sys.modules[module], name, None)))
        digests[path] = hashlib.sha256(text.encode()).hexdigest()[:16]
    return digests


def _modules_from(root: str) -> dict[str, Path]:
    """The files of that module and of the user's that it leads to.

    A user's module is in the same package, or was not installed as a library.
    """
    installed = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    modules: dict[str, Path] = {}
    waiting = [root]
    while waiting:
        module = waiting.pop()
        file = None if module in modules or _LIBRARIES.match(module) else _file_of(module)
        related = module.partition(".")[0] == root.partition(".")[0]
        if file and (related or not any(map(file.is_relative_to, installed))):
            modules[module], above = file, module.rpartition(".")[0]
            waiting += above, *_imports(_parsed(file), module if file.stem == "__init__" else above)
    return modules


def _parsed(file: Path) -> ast.Module:
    """Without docstrings. A compiled module stands as its digest."""
    source = file.read_bytes()
    if file.suffix != ".py":
        return ast.parse(f"0x{hashlib.sha256(source).hexdigest()}")
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError) as error:
        raise BioveilError(f"{file} is not valid Python: {error}.") from error
    for node in ast.walk(tree):
        if isinstance(node, _MAY_HAVE_A_DOCSTRING) and ast.get_docstring(node):
            node.body = node.body[1:] or [ast.Pass()]
    return tree


def _is_stale(module: str, file: Path, code: str) -> bool:
    loaded = sys.modules.get(module)
    this_import = getattr(loaded, "__spec__", None) or loaded  # a reload replaces the spec
    if not loaded or _AS_IMPORTED.get(file, (None,))[0] is not this_import:
        _AS_IMPORTED[file] = this_import, code
    return _AS_IMPORTED[file][1] != code


def _without_unused(code: str, everything: str) -> str:
    """The code without the classes that nothing else names, such as a second method's."""
    words = Counter(re.findall(r"\w+", everything))
    if words.keys() & {"globals", "__subclasses__", "__init_subclass__"}:  # which need no name
        return code
    used = []
    for statement in ast.parse(code).body:
        plain = isinstance(statement, ast.ClassDef) and not statement.decorator_list
        if not (plain and words[getattr(statement, "name", "")] == 1):
            used.append(ast.unparse(statement))
    return "\n".join(used)


def _imports(tree: ast.Module, package: str) -> Iterator[str]:
    """The names that may be modules, of imports at any depth and of `import_module("name")`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            above = package.rsplit(".", node.level - 1)[0] if node.level else ""
            module = ".".join(filter(None, [above, node.module]))
            yield from (module, *(f"{module}.{alias.name}" for alias in node.names))
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            yield from (str(given.value) for given in node.args if isinstance(given, ast.Constant))


def _file_of(module: str) -> Path | None:
    """Found without running any code."""
    origin = getattr(sys.modules.get(module), "__file__", None)
    top, *below = module.split(".")
    if module not in sys.modules and top not in ("", "__main__"):
        loaded = sys.modules.get(top)
        spec = getattr(loaded, "__spec__", None) if loaded else importlib.util.find_spec(top)
        for name in below:
            places = list(spec.submodule_search_locations or []) if spec else []
            spec = importlib.machinery.PathFinder.find_spec(name, places)
        origin = spec.origin if spec else None
    return Path(origin) if origin and Path(origin).is_file() else None


def _bytecode(part: Any) -> Any:
    """Stands for the source of a class that has no file, as in a notebook."""
    if isinstance(part, type):
        classes = [kind for kind in part.__mro__ if not _LIBRARIES.match(kind.__module__)]
        return [_bytecode(member) for kind in classes for member in vars(kind).values()]
    code = part.__code__ if inspect.isfunction(part) else part
    if inspect.iscode(code):
        return code.co_code, code.co_names, *map(_bytecode, code.co_consts)
    return part if isinstance(part, str | int | float | tuple) else None
