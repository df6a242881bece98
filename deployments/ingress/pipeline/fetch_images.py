"""This module gets a request's images ready for a replica, and fetches those that are URLs."""

import asyncio
import string
from contextlib import AbstractContextManager, nullcontext, suppress
from urllib.parse import quote

import aiohttp
from msgspec.structs import replace
from yarl import URL

from deployments.ingress.catalog.local import LocalModel
from deployments.ingress.catalog.waiting import waiting_for_model
from gateway.config.live import LiveConfig
from gateway.conversation import Dialogue, Image, Input, Prompt
from gateway.errors import GatewayError, invalid
from gateway.preprocess.image_files import is_cut_off
from gateway.preprocess.images import ImageRules
from gateway.protocols.common.old_images import NOTE, with_at_most, with_images

_MAX_REDIRECTS = 5
_MOST_DECODED_PIXELS = 16_000_000  # a larger image would take too much of the ingress's memory
_MAX_FETCHED_BYTES = 64 << 20  # for one request
_REDIRECTS = (301, 302, 303, 307, 308)


async def with_loaded_images(source: Input, model: LocalModel, rules: ImageRules) -> Input:
    """Fetch and check each image. One of the history that fails, or is one too many, becomes a note."""
    if not isinstance(source, Dialogue) or not any(message.mixed for message in source.messages):
        return source
    template = model.prompts.template
    if not template or not template.shows_images:
        return source

    source = with_at_most(source, await most_images(model, rules))
    images = [image for message in source.messages for image in message.images]
    if len(images) > rules.max_count:
        raise invalid(images[-1].param, f"a request may have up to {rules.max_count} images")

    if any(image.url for image in images):
        images = await Fetcher(rules).all_of(images)
    loaded = await asyncio.to_thread(_checked, images, rules)
    return with_images(source, lambda image: loaded.get(image.param, NOTE))


async def most_images(model: LocalModel, rules: ImageRules) -> int:
    """Return how many images the model can be shown in one request."""
    template = model.prompts.template
    if not template or not template.shows_images:
        return 0
    with suppress(GatewayError):
        facts = await model.facts()
        return min(rules.max_count, facts.max_images)
    return rules.max_count


def _checked(images: list[Image], rules: ImageRules) -> dict[str, Image]:
    """Return the images that are sound and fit, by their place in the request. The newest get their room first."""
    kept = {}
    room = rules.max_total_pixels
    for image in reversed(images):
        with _unless_old(image):
            pixels = rules.check(image.data, image.param)
            if pixels > room:
                problem = f"a request's images may have up to {rules.max_total_pixels} pixels in total"
                raise invalid(image.param, problem)
            room -= pixels
            # A replica would find the damage too, but too late for the caller to be told of it.
            if image.is_old and pixels <= _MOST_DECODED_PIXELS and is_cut_off(image.data):
                continue
            kept[image.param] = image
    return kept


def _unless_old(image: Image) -> AbstractContextManager[None]:
    """Let an error refuse the request, unless the image is of an earlier turn."""
    if image.is_old:
        return suppress(GatewayError)
    return nullcontext()


async def expanded(prompt: Prompt, model: LocalModel, config: LiveConfig) -> list[int]:
    """Return the prompt's ids as the engine will have them, with each image as its tokens."""
    if not prompt.images:
        return prompt.token_ids
    await model.facts()  # a model that has never had a replica fails soon
    async with waiting_for_model(config):
        return await model.replicas.expand(replace(prompt, text=""), config.max_failovers)


class Fetcher:
    """It fetches one request's images or files. Its errors never quote a URL, which may hold a signature."""

    def __init__(self, rules: ImageRules, noun: str = "image") -> None:
        self._rules = rules
        self._noun = noun
        self._room = max(_MAX_FETCHED_BYTES, rules.max_bytes)

    async def one(self, url: str, param: str) -> bytes:
        (fetched,) = await self.all_of([Image(param, url=url)])
        return fetched.data

    async def all_of(self, images: list[Image]) -> list[Image]:
        try:
            async with (
                aiohttp.ClientSession(headers={"user-agent": "raygate"}) as session,
                asyncio.TaskGroup() as group,
            ):
                tasks = [group.create_task(self._load(session, image)) for image in images]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [task.result() for task in tasks]

    async def _load(self, session: aiohttp.ClientSession, image: Image) -> Image:
        if image.url:
            with _unless_old(image):
                return await self._fetch(session, image)
        return image

    async def _fetch(self, session: aiohttp.ClientSession, image: Image) -> Image:
        try:
            async with asyncio.timeout(self._rules.timeout_s):
                data = await self._follow(session, _url(image.url), image.param)
        except TimeoutError:
            raise self._not_fetched(image.param, f"it took more than {self._rules.timeout_s:g} s") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise self._not_fetched(image.param, f"its URL or its server failed ({type(error).__name__})") from None
        return replace(image, url="", data=data)

    async def _follow(self, session: aiohttp.ClientSession, url: URL, param: str) -> bytes:
        for hop in range(_MAX_REDIRECTS + 1):
            if not self._rules.allows(url):
                which = "the host that it redirects to" if hop else "its host"
                raise self._not_fetched(
                    param, f"{which} is not in the gateway's `images.hosts`. Send it as base64 instead"
                )
            async with session.get(url, allow_redirects=False) as response:
                if response.status == 200:
                    return await self._read(response, param)
                if response.status not in _REDIRECTS or "location" not in response.headers:
                    raise self._not_fetched(param, f"its server answered {response.status}")
                url = url.join(_url(response.headers["location"]))
        raise self._not_fetched(param, f"it redirects more than {_MAX_REDIRECTS} times")

    async def _read(self, response: aiohttp.ClientResponse, param: str) -> bytes:
        data = bytearray()
        async for piece in response.content.iter_any():
            data += piece
            self._room -= len(piece)
            self._rules.check_size(len(data), param, self._noun)
            if self._room < 0:
                raise self._not_fetched(param, f"the total size of the request's {self._noun}s is too large")
        return bytes(data)

    def _not_fetched(self, param: str, cause: str) -> GatewayError:
        message = f"The {self._noun} at '{param}' was not fetched: {cause}."
        return GatewayError(message, 400, f"{self._noun}_not_fetched", param)


def _url(text: str) -> URL:
    """Escape only what cannot be sent, since any other change would break a signature."""
    return URL(quote(text, safe=string.punctuation), encoded=True)
