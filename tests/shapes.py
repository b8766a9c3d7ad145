"""Checks calls against their annotations, shapes included, as the tests run.

jaxtyping's own import hook does not work on Python 3.15. This one also waits for a function's first
call, by when its annotations can name a class that is defined later or imported lazily.
"""

import ast
import sys
from collections import Counter
from dataclasses import is_dataclass
from functools import cache, wraps
from importlib.machinery import PathFinder, SourceFileLoader

from beartype import BeartypeConf, beartype
from jaxtyping import jaxtyped

CHECKER = beartype(conf=BeartypeConf(is_pep484_tower=True))
CHECKED_CALLS = 20  # Of each function in each test. Later ones repeat these, and checks are slow.
calls = Counter()


def checked(target):
    if isinstance(target, type):
        if is_dataclass(target):
            target.__init__ = checked(target.__init__)
        return target
    typed = cache(lambda: jaxtyped(typechecker=CHECKER)(target))

    @wraps(target)
    def call(*args, **kwargs):
        calls[target] += 1
        return (typed() if calls[target] <= CHECKED_CALLS else target)(*args, **kwargs)

    return call


def marks(function):
    return map(ast.unparse, function.decorator_list)


class Loader(SourceFileLoader):
    def get_code(self, fullname):
        tree = ast.parse(self.get_data(self.path), self.path)
        for node in ast.walk(tree):
            decorator = ast.Name("__checked__")
            if isinstance(node, ast.ClassDef):
                node.decorator_list.insert(0, ast.copy_location(decorator, node))
            elif isinstance(node, ast.FunctionDef) and "no_type_check" not in marks(node):
                node.decorator_list.append(ast.copy_location(decorator, node))
        return compile(tree, self.path, "exec", dont_inherit=True)

    def exec_module(self, module):
        module.__checked__ = checked
        super().exec_module(module)


def check(package):
    class Finder:
        @staticmethod
        def find_spec(name, path=None, target=None):
            spec = name.startswith(f"{package}.") and PathFinder.find_spec(name, path, target)
            if not spec:
                return None
            spec.loader = Loader(name, spec.origin)
            return spec

    sys.meta_path.insert(0, Finder)
