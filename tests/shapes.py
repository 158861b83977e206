"""Checks the package's shape annotations at every call, through jaxtyping's import hook.

Only shapes are checked, since most functions take NumPy arrays, JAX arrays and numbers alike. The fields
of a named tuple that is an argument bind their dimensions for the whole call.
"""

import functools
import inspect
import types
import typing

import jax
import numpy as np
from jaxtyping import AbstractArray, AnnotationError, Shaped, jaxtyped, print_bindings


def check_shapes(function):
    signature = inspect.signature(function)

    @functools.wraps(function)
    def checked(*args, **kwargs):
        arguments = signature.bind(*args, **kwargs).arguments
        _require(
            array
            for name, value in arguments.items()
            if signature.parameters[name].kind is not inspect.Parameter.VAR_POSITIONAL
            for array in _arrays(name, signature.parameters[name].annotation, value)
        )
        result = function(*args, **kwargs)
        returned = _arrays("the result", signature.return_annotation, result)
        if hasattr(result, "_fields"):
            with jaxtyped("context"):
                _require(returned)
        else:
            _require(returned)
        return result

    return checked


def _arrays(name, hint, value):
    """The name, annotated dimensions and shape of each array within a value."""
    hint = getattr(hint, "__value__", hint)
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if value is None:
        return
    if origin in (typing.Union, types.UnionType):
        # jaxtyping expands ArrayLike into a union. With any other alternative, only arrays are checked.
        shaped = [part for part in parts if _is_array(part)]
        others = [part for part in parts if not _is_array(part) and part is not types.NoneType]
        if len({part.dim_str for part in shaped}) == 1 and (hasattr(value, "shape") or not others):
            yield from _arrays(name, shaped[0], value)
        elif not shaped and len(others) == 1:
            yield from _arrays(name, others[0], value)
    elif _is_array(hint):
        yield name, hint.dim_str, value.shape if hasattr(value, "shape") else np.shape(value)
    elif origin in (tuple, list) and isinstance(value, tuple | list):
        hints = parts if origin is tuple and ... not in parts else parts[:1] * len(value)
        for index, (part, item) in enumerate(zip(hints, value, strict=True)):
            yield from _arrays(f"{name}[{index}]", part, item)
    elif hasattr(origin or hint, "_fields") and isinstance(value, origin or hint):
        for field, part in (origin or hint).__annotations__.items():
            yield from _arrays(f"{name}.{field}", part, getattr(value, field))


def _is_array(hint):
    return isinstance(hint, type) and issubclass(hint, AbstractArray)


def _require(arrays):
    """Sums such as ``k+1`` come last, and stand for any size if nothing has bound their terms."""
    for name, dims, shape in sorted(arrays, key=lambda array: any(sign in array[1] for sign in "+-")):
        try:
            fits = isinstance(jax.ShapeDtypeStruct(shape, np.float32), Shaped[typing.Any, dims])
        except AnnotationError:
            fits = len(shape) == len(dims.split()) or "*" in dims
        if not fits:
            print_bindings()
            raise TypeError(f"{name} has shape {shape}, which does not fit {dims!r}.")
