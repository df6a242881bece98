"""These classes turn one definition in `definitions.py` into a method of `Client`, `AsyncClient` and the ingress."""

import asyncio
import inspect
import os
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import aclosing, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar, cast, overload

from deployments.methods.callers import AsyncCaller, BlockingCaller
from deployments.methods.streams import AsyncStream, Stream
from gateway.conversation import Json
from gateway.errors import GatewayError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Chunk = TypeVar("Chunk")
Function = Callable[..., Any]
File = bytes | str | os.PathLike[str] | IO[bytes]
# The ingress runs this for a call. It takes the ingress's HandleCalls, and then the handle's arguments.
Work = Callable[..., Awaitable[Any]]


class Method(ABC):
    """A method pairs a definition, which gives the clients' signature, with the work that the ingress does for it.

    Type checkers see a subclass's `__get__`. At run time, `install` gives each class a plain function in its place.
    """

    def __init__(self, definition: Function, work: Function) -> None:
        self.definition = definition
        self.work = work
        self.signature = inspect.signature(definition)

    @abstractmethod
    def for_client(self, name: str) -> Function: ...

    @abstractmethod
    def for_async_client(self, name: str) -> Function: ...

    @abstractmethod
    def for_ingress(self, name: str) -> Function: ...

    def _handle_arguments(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """Return the positional arguments, and then one dict of the others if the definition has any."""
        try:
            bound = self.signature.bind(None, *args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{name}(): {error}") from None
        bound.apply_defaults()

        arguments = list(bound.args[1:])
        takes_keywords = len(self.signature.parameters) > len(bound.args)
        if takes_keywords:
            arguments.append(bound.kwargs)
        return arguments

    def _work_arguments(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """Return the arguments for `work`. A handle takes either those, or the ones of the client's method."""
        with suppress(TypeError):
            bound = inspect.signature(self.work).bind(None, *args, **kwargs)
            return list(bound.args[1:])

        try:
            return self._handle_arguments(name, args, kwargs)
        except TypeError as error:
            raise GatewayError(f"{error}.", code="invalid_arguments") from None


class WholeCall(Method, Generic[Arguments, Result]):
    """This kind of method has one result."""

    def __init__(self, definition: Function, work: Work, operation: str | None = None) -> None:
        super().__init__(definition, work)
        self.operation = operation

    if TYPE_CHECKING:

        @overload
        def __get__(self, client: BlockingCaller, owner: type) -> Callable[Arguments, Result]: ...
        @overload
        def __get__(self, client: AsyncCaller, owner: type) -> Callable[Arguments, Coroutine[Any, Any, Result]]: ...
        def __get__(self, client: Any, owner: type) -> Any: ...

    def for_client(self, name: str) -> Function:
        def call(client: BlockingCaller, /, *args: Any, **kwargs: Any) -> Any:
            return client._call(name, self._handle_arguments(name, args, kwargs))

        return _with_signature(call, self.signature)

    def for_async_client(self, name: str) -> Function:
        async def call(client: AsyncCaller, /, *args: Any, **kwargs: Any) -> Any:
            return await client._call(name, self._handle_arguments(name, args, kwargs))

        return _with_signature(call, self.signature)

    def for_ingress(self, name: str) -> Function:
        async def method(ingress: Any, /, *args: Any, **kwargs: Any) -> Any:
            arguments = self._work_arguments(name, args, kwargs)
            return await self.work(ingress._calls, *arguments)

        return _with_signature(method, inspect.signature(self.work))


class UploadingCall(WholeCall[Arguments, Result]):
    """A client reads this kind's `file` itself, since a path names nothing on the ingress's node."""

    def for_client(self, name: str) -> Function:
        send = super().for_client(name)

        def call(client: BlockingCaller, /, *args: Any, **kwargs: Any) -> Any:
            return send(client, *args, **_with_file_read(kwargs))

        return _with_signature(call, self.signature)

    def for_async_client(self, name: str) -> Function:
        send = super().for_async_client(name)

        async def call(client: AsyncCaller, /, *args: Any, **kwargs: Any) -> Any:
            return await send(client, *args, **await asyncio.to_thread(_with_file_read, kwargs))

        return _with_signature(call, self.signature)


def _with_file_read(options: Json) -> Json:
    """Put the content in place of a path or an open file. Its name goes along, since upstreams tell a format by it."""
    file = options.get("file")
    if isinstance(file, str | os.PathLike):
        return {"filename": Path(file).name} | options | {"file": Path(file).read_bytes()}
    if file is not None and hasattr(file, "read"):
        return {"filename": Path(str(getattr(file, "name", ""))).name} | options | {"file": file.read()}
    return options


class StreamingCall(Method, Generic[Arguments, Chunk]):
    """This kind of method returns a stream of chunks. Its work yields them in lists."""

    def __init__(self, definition: Function, work: Function, chunk_type: type[Chunk]) -> None:
        super().__init__(definition, work)
        self._chunk_type = chunk_type

    if TYPE_CHECKING:

        @overload
        def __get__(self, client: BlockingCaller, owner: type) -> Callable[Arguments, Stream[Chunk]]: ...
        @overload
        def __get__(self, client: AsyncCaller, owner: type) -> Callable[Arguments, AsyncStream[Chunk]]: ...
        def __get__(self, client: Any, owner: type) -> Any: ...

    def for_client(self, name: str) -> Function:
        return self._for_client_with(Stream, name)

    def for_async_client(self, name: str) -> Function:
        return self._for_client_with(AsyncStream, name)

    def for_ingress(self, name: str) -> Function:
        async def method(ingress: Any, /, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
            arguments = self._work_arguments(name, args, kwargs)
            async with aclosing(self.work(ingress._calls, *arguments)) as groups:
                async for group in groups:
                    for chunk in group:
                        yield chunk

        return method

    def _for_client_with(self, stream_class: Any, name: str) -> Function:
        def stream(client: BlockingCaller | AsyncCaller, /, *args: Any, **kwargs: Any) -> Any:
            return client._stream(name, self._handle_arguments(name, args, kwargs))

        signature = self.signature.replace(return_annotation=stream_class[self._chunk_type])
        return _with_signature(stream, signature)


def _with_signature(function: Any, signature: inspect.Signature) -> Function:
    """Make the function show this signature to `help`, to editors and to `typing.get_type_hints`."""
    annotations = {}
    for name, parameter in signature.parameters.items():
        if parameter.annotation is not signature.empty:
            annotations[name] = parameter.annotation
    if signature.return_annotation is not signature.empty:
        annotations["return"] = signature.return_annotation

    function.__signature__ = signature
    function.__annotations__ = annotations
    return cast(Function, function)


def install(definitions: type, target: type, make: Callable[[str, Method], Function]) -> None:
    """Give `target` a function for each method that the class `definitions` has."""
    for name, method in vars(definitions).items():
        if isinstance(method, Method):
            function = make(name, method)
            function.__name__ = name
            function.__qualname__ = f"{target.__name__}.{name}"
            function.__doc__ = method.definition.__doc__
            setattr(target, name, function)


def calls(work: Work) -> Callable[[Callable[Concatenate[Any, Arguments], Result]], WholeCall[Arguments, Result]]:
    """Define a method for which the ingress runs `work` with the handle's arguments."""
    return lambda definition: WholeCall(definition, work)


def uploads(work: Work) -> Callable[[Callable[Concatenate[Any, Arguments], Result]], WholeCall[Arguments, Result]]:
    """Define a method that sends a `file`."""
    return lambda definition: UploadingCall(definition, work)


def runs(operation: str) -> Callable[[Callable[Concatenate[Any, Arguments], Result]], WholeCall[Arguments, Result]]:
    """Define a method that runs a model, through the operation of that name in the table of protocols."""

    def work(ingress: Any, request: Json) -> Any:
        return ingress.whole(operation, request)

    return lambda definition: WholeCall(definition, work, operation)


def streams(whole: WholeCall[Arguments, Any], chunk_type: type[Chunk]) -> StreamingCall[Arguments, Chunk]:
    """Define the streaming form of a method that runs a model."""
    assert whole.operation, "only a model's reply can be streamed"

    def work(ingress: Any, request: Json) -> Any:
        return ingress.chunks(whole.operation, request)

    return StreamingCall(whole.definition, work, chunk_type)


def yields(work: Function) -> Callable[[Callable[Concatenate[Any, Arguments], object]], StreamingCall[Arguments, Json]]:
    """Define a method for which the ingress runs the generator `work`, with the keyword arguments as one dict."""
    return lambda definition: StreamingCall(definition, work, Json)
