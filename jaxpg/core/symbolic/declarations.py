"""Decorators that declare a function's stored name, and the encoding of its arguments.

A declared name is part of the stored format, so it must not change when its function is renamed.
An argument that equals its default is left out, so a release may append parameters.
"""

import dataclasses
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import wraps
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpg.core.symbolic.primitive import bind_symbol, make_symbolic_inputs

_resolver: ContextVar[Any] = ContextVar("resolver", default=None)
# Part of JAX's cache keys, so that no trace with symbols is reused with another resolver or none.
_resolver_id = jax.make_user_context(0)
_resolver_ids = itertools.count(1)
_recorded_calls: ContextVar[dict | None] = ContextVar("recorded_calls", default=None)
DIFFERENTIATION_ERRORS = (TypeError, ValueError, NotImplementedError)


class EncodingError(TypeError):
    """An argument is not data, so the call must be traced to its operations."""


class Declaration(NamedTuple):
    """A function's stored name, and the arguments of the factory that returned it."""

    name: str
    arguments: Mapping[Any, Any]
    defaults: Mapping[Any, Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Callback:
    """A function argument of a declared function. It is hashed on the input types it receives."""

    function: Callable

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call the function, and record the input types if a symbol is being created."""
        if (calls := _recorded_calls.get()) is not None:
            shapes = jax.tree.map(_convert_to_shape, (args, kwargs))
            calls.setdefault(self, {})[repr(jax.tree.leaves(shapes))] = shapes
        return self.function(*args, **kwargs)


# For each callback, the distinct `(args, kwargs)` shapes that it was called with, by their repr.
CallbackCalls = dict[Callback, dict[str, Any]]


@contextmanager
def use_resolver(resolve: Callable[[Any], Any] | None) -> Iterator[None]:
    """Within this context, declared functions trace to symbols, unless `resolve` is None.

    `resolve(value)` returns the data to encode instead of an argument such as a `Problem`, and
    returns any other argument unchanged.
    """
    token = _resolver.set(resolve)
    try:
        with _resolver_id(0 if resolve is None else next(_resolver_ids)):
            yield
    finally:
        _resolver.reset(token)


def declare_function[F: Callable](name: str) -> Callable[[F], F]:
    """Return a decorator that declares `name` for a function of its arguments alone."""
    return lambda function: _wrap_function(function, Declaration(name, {}, {}), bind_signature=True)


def declare_methods[T: type](name: str, *method_names: str) -> Callable[[T], T]:
    """Return a class decorator that declares each of `method_names` as `{name}.{method}`."""

    def decorate(cls: T) -> T:
        for method in method_names:
            setattr(cls, method, declare_function(f"{name}.{method}")(getattr(cls, method)))
        return cls

    return decorate


def declare_factory[F: Callable](name: str, container: str | None = None) -> Callable[[F], F]:
    """Return a decorator that applies `declare` to a factory's result, with its arguments.

    Callable arguments are hashed as user code. So are the fields of the argument `container`.
    """

    def decorate(factory: Any) -> Any:
        signature = inspect.signature(factory)

        @wraps(factory)
        def call_factory(*args: Any, **kwargs: Any) -> Any:
            try:
                bound = signature.bind(*args, **kwargs)
            except TypeError:  # Python's own message names the factory.
                return factory(*args, **kwargs)
            for key, value in bound.arguments.items():
                if callable(value) and value is not signature.parameters[key].default:
                    bound.arguments[key] = Callback(value)
                elif key == container:
                    bound.arguments[key] = _map_functions(lambda _, field: Callback(field), value)
            return declare(factory(*bound.args, **bound.kwargs), name, *_index_arguments(bound))

        return call_factory

    return decorate


def declare[T](
    result: T, name: str, arguments: Mapping[Any, Any], defaults: Mapping[Any, Any] | None = None
) -> T:
    """Declare that `result` is determined by `name` and `arguments`.

    Args:
        result: A function, or a named tuple or dataclass, each of whose functions is declared.
        name: The stored name.
        arguments: The values that `result` was created from, by name or index.
        defaults: The defaults of `arguments`. An argument that equals its default is not encoded.
    """
    # A caller may change a list or a dict after the factory has read it.
    snapshot = {
        key: value.copy() if isinstance(value, list | dict) else value
        for key, value in arguments.items()
    }

    def wrap_field(field: str, function: Callable) -> Any:
        return _wrap_function(function, Declaration(f"{name}.{field}", snapshot, defaults or {}))

    return wrap_field("call", result) if callable(result) else _map_functions(wrap_field, result)


def is_declared(function: Any) -> bool:
    """Return whether `function` has a declared name."""
    # `functools.wraps` copies attributes to a user's wrapper, but not the globals.
    return getattr(function, "__globals__", None) is globals()


def summarize_function(function: Any) -> jax.Array | None:
    """Return a symbol for `function` if it is declared and has no user code, and otherwise None."""
    if not is_declared(function):
        return None
    name, arguments, defaults = function.declaration
    encoder = _Encoder(None)
    with suppress(EncodingError):
        return encoder.bind_scalar((name, encoder.encode_arguments(arguments, defaults)))
    return None


def encode_value(value: Any) -> jax.Array:
    """Return a symbol for `value`, a pytree of numbers, strings, arrays and dataclasses."""
    encoder = _Encoder(None)
    return encoder.bind_scalar(encoder.encode_value(value))


def is_default(value: Any, default: Any) -> bool:
    """Return whether the argument `value` is known to equal `default`. A tracer never is."""
    if isinstance(value, Callback):
        return value.function is default
    if isinstance(value, tuple | list) and isinstance(default, Sequence):
        return len(value) == len(default) and all(map(is_default, value, default))
    is_scalar = isinstance(value, int | float | str | np.generic)
    return value is default or (is_scalar and np.ndim(default) == 0 and bool(value == default))


def call_with_derivatives(function: Callable, *args: Any, **kwargs: Any) -> list:
    """Return `function(*args, **kwargs)` and its first and second derivatives, where they exist.

    Unlike the result, the derivatives depend on custom derivative rules. They are taken with
    respect to all float arguments, or if that fails, to those in the first argument.
    """
    result = function(*args, **kwargs)
    leaves, treedef = jax.tree.flatten((args, kwargs))
    float_indices = [index for index, leaf in enumerate(leaves) if _is_float_array(leaf)]
    first_argument_size = len(jax.tree.leaves(args[:1]))
    first_argument_indices = [index for index in float_indices if index < first_argument_size]

    def compute_outputs(inputs: dict[int, jax.Array]) -> list:
        all_leaves = [inputs.get(index, leaf) for index, leaf in enumerate(leaves)]
        args, kwargs = jax.tree.unflatten(treedef, all_leaves)
        return list(filter(_is_float_array, jax.tree.leaves(function(*args, **kwargs))))

    def compute_gradient(inputs: dict[int, jax.Array]) -> Any:
        outputs, pull_back = jax.vjp(compute_outputs, inputs)
        return pull_back(make_symbolic_inputs("cotangent", outputs))

    for indices in filter(None, (float_indices, first_argument_indices)):
        inputs = {index: leaves[index] for index in indices}
        with suppress(*DIFFERENTIATION_ERRORS):
            tangents = make_symbolic_inputs("tangent", inputs)
            return [result, jax.jvp(compute_gradient, (inputs,), (tangents,))]
        with suppress(*DIFFERENTIATION_ERRORS):
            return [result, compute_gradient(inputs)]
    return [result]


def _wrap_function(function: Any, declaration: Declaration, bind_signature: bool = False) -> Any:
    """Return `function` with the attribute `declaration`, traced to a symbol under a resolver.

    With `bind_signature`, a call's arguments are matched to the signature before they are encoded.
    """

    @wraps(function, updated=())
    def call_declared(*args: Any, **kwargs: Any) -> Any:
        # Under `jax.ensure_compile_time_eval` the caller needs concrete values.
        if _resolver.get() is not None and not jax.config.eager_constant_folding:  # type: ignore[attr-defined]
            with suppress(EncodingError):
                return _call_symbolically(function, declaration, bind_signature, args, kwargs)
        return function(*args, **kwargs)

    call_declared.declaration = declaration  # type: ignore[attr-defined]
    return call_declared


def _call_symbolically(
    function: Callable, declaration: Declaration, bind_signature: bool, args: tuple, kwargs: dict
) -> Any:
    """Return a result with the structure and the types of `function`'s, from one symbol."""

    def wrap_callback(value: Any) -> Any:  # A callable pytree, such as an Equinox module, is data.
        return Callback(value) if callable(value) and jax.tree_util.all_leaves([value]) else value

    args = tuple(map(wrap_callback, args))
    kwargs = {name: wrap_callback(value) for name, value in kwargs.items()}
    result_leaves, treedef, avals, calls = _trace_implementation(function, args, kwargs)
    inputs: tuple[Mapping, Mapping]
    if bind_signature:
        inputs = _index_arguments(inspect.signature(function).bind(*args, **kwargs))
    else:
        inputs = dict(enumerate(args)) | kwargs, {}
    encoder = _Encoder(calls)
    factory_label = encoder.encode_arguments(declaration.arguments, declaration.defaults)
    label = declaration.name, factory_label, encoder.encode_arguments(*inputs)
    outputs = iter(bind_symbol(repr(label), encoder.operands, avals))
    leaves = [next(outputs) if _is_array(leaf) else leaf for leaf in result_leaves]
    return jax.tree.unflatten(treedef, leaves)


def _trace_implementation(
    function: Callable, args: tuple, kwargs: dict
) -> tuple[list, Any, list, CallbackCalls]:
    """Trace `function(*args, **kwargs)` without symbols.

    Returns:
        The result's leaves and treedef, the types of its arrays, and the calls of callbacks.
    """
    flat_results = []
    calls: CallbackCalls = {}

    def compute_arrays() -> list:
        leaves, treedef = jax.tree.flatten(function(*args, **kwargs))
        flat_results.append((leaves, treedef))
        return list(filter(_is_array, leaves))

    token = _recorded_calls.set(calls)
    try:
        with use_resolver(None):
            avals = jax.make_jaxpr(compute_arrays)().out_avals
    finally:
        _recorded_calls.reset(token)
    ((leaves, treedef),) = flat_results
    return leaves, treedef, avals, calls


@dataclasses.dataclass
class _Encoder:
    """Splits values into a label of Python literals and a list of array operands."""

    calls: CallbackCalls | None  # None if no call was traced
    operands: list = dataclasses.field(default_factory=list)

    def bind_scalar(self, label: Any) -> jax.Array:
        """Return a scalar symbol of `label` and the operands that have been collected."""
        return bind_symbol(repr(label), self.operands, [jax.core.ShapedArray((), np.int32)])[0]

    def encode_arguments(self, arguments: Mapping, defaults: Mapping) -> list:
        """Return `(key, label)` for each of `arguments` that differs from its default."""
        return [
            (str(key), self.encode_value(arguments[key]))
            for key in sorted(arguments, key=str)
            if not (key in defaults and is_default(arguments[key], defaults[key]))
        ]

    def encode_value(self, value: Any) -> Any:
        """Return the label of `value`, and append its arrays to `operands`."""
        match value := _resolver.get()(value):
            case None | bool() | str():
                return value
            case int() | float() | np.number() | np.bool():
                return float(value)
            case jax.Array() | np.ndarray():
                self.operands.append(jnp.asarray(value))
                return "array"
            case Callback():
                return self._encode_callback(value)
            case Mapping():
                return self.encode_arguments(value, {})
        if not jax.tree_util.all_leaves([value]):
            children = jax.tree.leaves(value, is_leaf=lambda node: node is not value)
            labels = list(map(self.encode_value, children))
            while labels and labels[-1] is None:  # A release may append optional fields.
                labels.pop()
            return labels
        if dataclasses.is_dataclass(value) and not callable(value):
            fields = dataclasses.fields(value)
            values = {field.name: getattr(value, field.name) for field in fields}
            return self.encode_arguments(values, {field.name: field.default for field in fields})
        raise EncodingError(f"cannot encode a value of type {type(value).__name__}")

    def _encode_callback(self, callback: Callback) -> list:
        """Encode the results and derivatives of `callback` for each of its input types."""
        if self.calls is None:
            raise EncodingError("the input types of a callback are known only from a traced call")
        labels = []
        for _, shapes in sorted(self.calls.get(callback, {}).items()):
            leaves, treedef = jax.tree.flatten(shapes)
            inputs = iter(make_symbolic_inputs("argument", list(filter(_is_shape, leaves))))
            leaves = [next(inputs) if _is_shape(x) else x for x in leaves]
            args, kwargs = jax.tree.unflatten(treedef, leaves)
            labels.append(
                self.encode_value(call_with_derivatives(callback.function, *args, **kwargs))
            )
        return labels


def _index_arguments(bound: inspect.BoundArguments) -> tuple[dict, dict]:
    """Return a call's arguments and defaults by position, or by name if they are keyword-only."""
    arguments, defaults = {}, {}
    for index, (name, parameter) in enumerate(bound.signature.parameters.items()):
        if name in bound.arguments:
            key = name if parameter.kind is parameter.KEYWORD_ONLY else index
            arguments[key], defaults[key] = bound.arguments[name], parameter.default
    return arguments, defaults


def _map_functions(transform: Callable[[str, Callable], Any], record: Any) -> Any:
    """Return a named tuple or a dataclass with `transform(name, field)` for each callable field."""
    if dataclasses.is_dataclass(record) and not isinstance(record, type):
        names = [field.name for field in dataclasses.fields(record) if field.init]
        fields = {name: getattr(record, name) for name in names}
    elif hasattr(record, "_asdict"):
        fields = record._asdict()
    else:
        return record
    functions = {name: transform(name, value) for name, value in fields.items() if callable(value)}
    return type(record)(**fields | functions)


def _is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray)


def _is_float_array(value: Any) -> bool:
    return _is_array(value) and jnp.issubdtype(value.dtype, jnp.floating)


def _is_shape(value: Any) -> bool:
    return isinstance(value, jax.ShapeDtypeStruct)


def _convert_to_shape(value: Any) -> Any:
    return jax.ShapeDtypeStruct(value.shape, value.dtype) if _is_array(value) else value
