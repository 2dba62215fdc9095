"""Change one object or function, where Lightning or Python has no hook."""

import builtins
import io
import os
import pathlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, update_wrapper
from typing import Any


@contextmanager
def patch_method(owner: object, method: str, replacement: Any) -> Iterator[None]:
    """Shadow a method of one object for a while, where Lightning has no hook."""
    earlier = vars(owner).get(method)
    vars(owner)[method] = replacement
    try:
        yield
    finally:
        vars(owner).pop(method, None)
        if earlier is not None:
            vars(owner)[method] = earlier


def extend(target: Any, mixin: type, **attributes: Any) -> None:
    """Give one object a mixin's methods, and these attributes. A copy or a pickle of it has neither."""
    stock: Any = vars(type(target)).get("stock_class", type(target))

    def reduce(instance: Any, _protocol: int) -> tuple[Any, ...]:
        return blank, (stock,), *stock.__reduce_ex__(instance, 2)[2:]

    names = {"__module__": stock.__module__, "__reduce_ex__": reduce, "stock_class": stock}
    target.__class__ = type(stock.__name__, (mixin, stock), names | attributes)


def blank(kind: Any) -> Any:
    """An instance for a copy or a pickle to fill."""
    return kind.__new__(kind)


def wrap_file_function(module: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` gets the function that it replaces, and then that function's arguments."""
    stock = getattr(module, name)
    # Unlike a function, and like the built-in one, a partial does not become a method in a class.
    wrapped = update_wrapper(partial(wrapper, stock), stock)
    # Python 3.10's pathlib has taken its own references.
    for holder in (module, builtins, io, getattr(pathlib, "_NormalAccessor", None)):
        if getattr(holder, name, None) is stock:
            setattr(holder, name, staticmethod(wrapped) if isinstance(holder, type) else wrapped)
    for supporters in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
        if stock in supporters:
            supporters.add(wrapped)
