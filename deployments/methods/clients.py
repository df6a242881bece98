"""Each client joins the definitions of the methods to one way of calling. `deployments.client` makes both public."""

from deployments.methods.callers import AsyncCaller, BlockingCaller
from deployments.methods.definitions import Methods
from deployments.methods.kinds import install


class Client(Methods, BlockingCaller):
    """This client calls a gateway and waits for the result. Its methods raise GatewayError.

    It connects to Ray at `address`, unless this process is already connected. With an `api_key`, its calls count as
    that key's.
    """


class AsyncClient(Methods, AsyncCaller):
    """This client has the same methods as `Client`, for asyncio. Use it inside a Serve deployment."""


install(Methods, Client, lambda name, method: method.for_client(name))
install(Methods, AsyncClient, lambda name, method: method.for_async_client(name))
