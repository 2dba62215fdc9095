"""What an exported model has in place of its training data."""

from typing import Any, NoReturn

from lightning_byoc.sagemaker.failure import JobError


class WasLeftOut(JobError, AttributeError):
    """Code that only looks for an attribute, with `hasattr`, goes on."""


class LeftOut:
    """Any use of it raises an error that names it. Stored models name this class, so the name stays."""

    def __init__(self, name: str) -> None:
        self.left_out = name

    def __repr__(self) -> str:
        return f"<'{self.left_out}', which the export leaves out>"

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise WasLeftOut(
            f"the export leaves out '{self.left_out}', as training data or a secret. Set it on the loaded "
            "model, or pass it again if it is an argument. To export it, keep it in a buffer."
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__") or name == "left_out":
            raise AttributeError(name)
        self._refuse()

    @classmethod
    def __torch_function__(cls, _function: Any, _types: Any, given: Any = (), named: Any = None) -> NoReturn:
        values = [*given, *(named or {}).values()]
        values += [item for it in values if isinstance(it, list | tuple) for item in it]
        next(it for it in values if isinstance(it, cls))._refuse()

    __len__ = __iter__ = __getitem__ = __contains__ = __call__ = __array__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __matmul__ = _refuse
