"""Gets a request's images ready for a replica, fetching those that are URLs."""

import asyncio
import string
from urllib.parse import quote

import aiohttp
from msgspec.structs import replace
from yarl import URL

from deployments.ingress.models.local import LocalModel
from deployments.ingress.pipeline.queue_timeout import waiting_for_model
from gateway.config.live import LiveConfig
from gateway.conversation import Image, Prompt
from gateway.errors import GatewayError, invalid
from gateway.preprocess.images import ImageRules

_MAX_REDIRECTS = 5
_MAX_FETCHED_BYTES = 64 << 20  # for one request
_REDIRECTS = (301, 302, 303, 307, 308)


async def load_images(images: list[Image], rules: ImageRules) -> list[Image]:
    if len(images) > rules.max_count:
        raise invalid(images[-1].param, f"a request may have up to {rules.max_count} images")
    if any(image.url for image in images):
        images = await _Fetcher(rules).all_of(images)
    if images:
        await asyncio.to_thread(rules.check_all, images)
    return images


async def with_images(prompt: Prompt, model: LocalModel, config: LiveConfig) -> list[int]:
    """The prompt's ids as the engine will have them."""
    if not prompt.images:
        return prompt.token_ids
    await model.facts()  # a model that has never had a replica fails soon
    loaded = Prompt("", prompt.token_ids, await load_images(prompt.images, config.images))
    async with waiting_for_model(config):
        return await model.replicas.expand(loaded, config.max_failovers)


class _Fetcher:
    """No message has a URL, which may hold a signature."""

    def __init__(self, rules: ImageRules) -> None:
        self._rules = rules
        self._room = max(_MAX_FETCHED_BYTES, rules.max_bytes)

    async def all_of(self, images: list[Image]) -> list[Image]:
        try:
            async with (
                aiohttp.ClientSession(headers={"user-agent": "raygate"}) as session,
                asyncio.TaskGroup() as group,
            ):
                loaded = [group.create_task(self._load(session, image)) for image in images]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [each.result() for each in loaded]

    async def _load(self, session: aiohttp.ClientSession, image: Image) -> Image:
        if not image.url:
            return image
        try:
            async with asyncio.timeout(self._rules.timeout_s):
                return replace(image, url="", data=await self._follow(session, _url(image.url), image.param))
        except TimeoutError:
            raise _not_fetched(image.param, f"it took more than {self._rules.timeout_s:g} s") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise _not_fetched(image.param, f"its URL or its server failed ({type(error).__name__})") from None

    async def _follow(self, session: aiohttp.ClientSession, url: URL, param: str) -> bytes:
        for hop in range(_MAX_REDIRECTS + 1):
            if not self._rules.allows(url):
                which = "the host that it redirects to" if hop else "its host"
                raise _not_fetched(
                    param, f"{which} is not in the gateway's `images.hosts`. Send the image as base64 instead"
                )
            async with session.get(url, allow_redirects=False) as response:
                if response.status == 200:
                    return await self._read(response, param)
                if response.status not in _REDIRECTS or "location" not in response.headers:
                    raise _not_fetched(param, f"its server answered {response.status}")
                url = url.join(_url(response.headers["location"]))
        raise _not_fetched(param, f"it redirects more than {_MAX_REDIRECTS} times")

    async def _read(self, response: aiohttp.ClientResponse, param: str) -> bytes:
        data = bytearray()
        async for piece in response.content.iter_any():
            data += piece
            self._room -= len(piece)
            self._rules.check_size(len(data), param)
            if self._room < 0:
                raise _not_fetched(param, "the total size of the request's images is too large")
        return bytes(data)


def _url(text: str) -> URL:
    """Escapes only what cannot be sent, since any other change would break a signature."""
    return URL(quote(text, safe=string.punctuation), encoded=True)


def _not_fetched(param: str, cause: str) -> GatewayError:
    return GatewayError(f"The image at '{param}' was not fetched: {cause}.", 400, "image_not_fetched", param)
