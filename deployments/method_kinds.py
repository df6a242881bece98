"""Turns one definition in `methods.py` into a method of `Client`, of `AsyncClient` and of the ingress."""

import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping
from contextlib import aclosing
from functools import wraps
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar, overload

if TYPE_CHECKING:
    from deployments.client import AsyncClient, AsyncStream, Client, Stream

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Chunk = TypeVar("Chunk")
Function = Callable[..., Any]
Work = Callable[..., Awaitable[Any]]  # takes the ingress's HandleCalls, and then the handle's arguments


class Method:
    name: str

    def __init__(self, definition: Function) -> None:
        self.definition = definition
        self._signature = inspect.signature(definition)

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def for_ingress(self) -> Function:
        raise NotImplementedError

    def _named(self, function: Function) -> Function:
        function = wraps(self.definition)(function)
        function.__name__ = function.__qualname__ = self.name
        return function

    def _handle_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """The positional arguments, and then one dict of the others if the definition has any."""
        bound = self._signature.bind(None, *args, **kwargs)
        bound.apply_defaults()
        positional = bound.args[1:]
        takes_keywords = len(self._signature.parameters) > len(bound.args)
        return [*positional, bound.kwargs] if takes_keywords else [*positional]


class Call(Method, Generic[Arguments, Result]):
    """A method with one result."""

    def __init__(self, definition: Function, work: Work, operation: str | None = None) -> None:
        super().__init__(definition)
        self._work = work
        self.operation = operation

    @overload
    def __get__(self, client: "Client", owner: type) -> Callable[Arguments, Result]: ...
    @overload
    def __get__(self, client: "AsyncClient", owner: type) -> Callable[Arguments, Coroutine[Any, Any, Result]]: ...
    def __get__(self, client: Any, owner: Any) -> Any:
        def call(client: Any, /, *args: Any, **kwargs: Any) -> Any:
            return client._call(self.name, self._handle_arguments(args, kwargs))

        async def call_async(client: Any, /, *args: Any, **kwargs: Any) -> Any:
            return await call(client, *args, **kwargs)

        return self._named(call_async if inspect.iscoroutinefunction(owner._call) else call).__get__(client, owner)

    def for_ingress(self) -> Function:
        work = self._work

        async def method(ingress: Any, /, *args: Any, **kwargs: Any) -> Any:
            return await work(ingress._calls, *args, **kwargs)

        return method


class StreamingCall(Method, Generic[Arguments, Chunk]):
    """A method whose result is a stream of chunks."""

    def __init__(self, definition: Function, operation: str) -> None:
        super().__init__(definition)
        self._operation = operation

    @overload
    def __get__(self, client: "Client", owner: type) -> Callable[Arguments, "Stream[Chunk]"]: ...
    @overload
    def __get__(self, client: "AsyncClient", owner: type) -> Callable[Arguments, "AsyncStream[Chunk]"]: ...
    def __get__(self, client: Any, owner: Any) -> Any:
        def stream(client: Any, /, *args: Any, **kwargs: Any) -> Any:
            return client._stream(self.name, self._handle_arguments(args, kwargs))

        function = self._named(stream)
        function.__doc__ = f"{function.__doc__} The reply comes as a stream of chunks."
        return function.__get__(client, owner)

    def for_ingress(self) -> Function:
        operation = self._operation

        async def method(ingress: Any, request: Mapping[str, Any]) -> AsyncIterator[Any]:
            async with aclosing(ingress._calls.chunks(operation, request)) as chunks:
                async for chunk in chunks:
                    yield chunk

        return method


def calls(work: Work) -> Callable[[Callable[Concatenate[Any, Arguments], Result]], Call[Arguments, Result]]:
    """The ingress runs `work` with the handle's arguments."""
    return lambda definition: Call(definition, work)


def runs(operation: str) -> Callable[[Callable[Concatenate[Any, Arguments], Result]], Call[Arguments, Result]]:
    """The ingress runs a model, by the operation of that name in the table of protocols."""
    return lambda definition: Call(definition, lambda ingress, request: ingress.whole(operation, request), operation)


def streams(whole: Call[Arguments, Any], chunk: type[Chunk]) -> StreamingCall[Arguments, Chunk]:
    """The streaming form of a method that runs a model. `chunk` is for type checkers."""
    assert whole.operation, "only a model's reply can be streamed"
    return StreamingCall(whole.definition, whole.operation)
