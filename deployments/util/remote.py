"""Calls to other processes, which mypy checks against the method that they reach."""

from collections.abc import Awaitable, Callable
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, overload

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Result_co = TypeVar("Result_co", covariant=True)


class RemoteCall(Awaitable[Result_co], Protocol):
    def cancel(self) -> None:
        """Only a call to a Serve deployment has it."""


@overload
def remote(
    handle: Any, method: Callable[Concatenate[Any, Arguments], Awaitable[Result]]
) -> Callable[Arguments, RemoteCall[Result]]: ...
@overload
def remote(
    handle: Any, method: Callable[Concatenate[Any, Arguments], Result]
) -> Callable[Arguments, RemoteCall[Result]]: ...
def remote(handle: Any, method: Callable[..., Any]) -> Any:
    """For example, `await remote(handle, EngineReplica.describe)()`. `handle` is an actor's or a deployment's."""
    return getattr(handle, method.__name__).remote
