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
from jaxtyping import AbstractArray, AnnotationError, Shaped, jaxtyped


def check_shapes(function):
    """jaxtyping applies this to two stubs of each function: one without its result, and one with."""
    signature = inspect.signature(function)
    hints = {
        name: each.annotation
        for name, each in signature.parameters.items()
        if each.kind is not each.VAR_POSITIONAL
    }
    if not any(map(_has_arrays, [*hints.values(), signature.return_annotation])):
        return function

    @functools.wraps(function)
    def checked(*args, **kwargs):
        arguments = signature.bind(*args, **kwargs).arguments
        given = [
            array
            for name in hints
            if name in arguments
            for array in _arrays(name, hints[name], arguments[name])
        ]
        result = function(*args, **kwargs)
        returned = list(_arrays("the result", signature.return_annotation, result))
        # A returned state may have other sizes than the one that it was made from.
        for arrays in (given, returned) if hasattr(result, "_fields") else (given + returned,):
            _require(tuple(arrays))
        return result

    return checked


@functools.cache
def _parts(hint):
    hint = getattr(hint, "__value__", hint)
    return hint, typing.get_origin(hint) or hint, typing.get_args(hint)


def _has_arrays(hint):
    hint, origin, parts = _parts(hint)
    inner = parts if origin in (typing.Union, types.UnionType, tuple, list) else ()
    return _is_array(hint) or hasattr(origin, "_fields") or any(map(_has_arrays, inner))


def _arrays(name, hint, value):
    """The name, annotated dimensions and shape of each array within a value."""
    hint, origin, parts = _parts(hint)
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
    elif origin in (tuple, list) and parts and isinstance(value, tuple | list):
        hints = parts if origin is tuple and ... not in parts else parts[:1] * len(value)
        for index, (part, item) in enumerate(zip(hints, value, strict=True)):
            yield from _arrays(f"{name}[{index}]", part, item)
    elif hasattr(origin, "_fields") and isinstance(value, origin):
        for field, part in origin.__annotations__.items():
            yield from _arrays(f"{name}.{field}", part, getattr(value, field))


def _is_array(hint):
    return isinstance(hint, type) and issubclass(hint, AbstractArray)


@functools.cache
@jaxtyped(typechecker=None)
def _require(arrays):
    """Sums such as ``k+1`` come last, and stand for any size if nothing has bound their terms."""
    for name, dims, shape in sorted(arrays, key=lambda array: any(sign in array[1] for sign in "+-")):
        try:
            fits = isinstance(jax.ShapeDtypeStruct(shape, np.float32), Shaped[typing.Any, dims])
        except AnnotationError:
            fits = len(shape) == len(dims.split()) or "*" in dims
        if not fits:
            raise TypeError(f"{name} has shape {shape}, which does not fit {dims!r} among {arrays}.")
