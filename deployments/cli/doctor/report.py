"""This module runs the doctor's checks in order."""

from collections.abc import Iterator
from importlib.util import find_spec

from ray.serve.schema import HTTPOptionsSchema

from deployments.cli.config.serve_file import ServeFile
from deployments.cli.doctor import gpu, host
from deployments.cli.doctor.cards import Driver
from deployments.cli.doctor.findings import Finding
from deployments.cli.doctor.models import check_hub, check_repos
from deployments.cli.models.capacity import Footprint, footprint_of, footprints_of, shortfalls, this_machine, uses_gpu
from deployments.cli.models.checks import check_models
from deployments.cli.models.hub import Listing
from deployments.cluster.placement import Nodes
from deployments.engine.toolkit import Toolkit
from gateway.config.models import ModelSpec
from gateway.errors import ConfigError


def examine_for_any_model() -> Iterator[Finding]:
    nodes = this_machine()
    footprints = [footprint_of(ModelSpec(name="any", source="any"), nodes, {})]
    yield from _examine_gpus(Driver.find(), footprints, nodes)
    yield from _examine_host(footprints, [], HTTPOptionsSchema(host="127.0.0.1"))
    yield check_hub()


def examine_for(file: ServeFile) -> Iterator[Finding]:
    nodes = this_machine()
    driver = Driver.find()
    footprints = footprints_of(file, nodes)
    yield from _examine_gpus(driver, footprints, nodes)

    listings, about_repos = check_repos(file)
    yield from gpu.check_weights_fit(driver.visible, footprints, listings)
    yield from _examine_host(footprints, listings, file.schema.http_options)
    yield from about_repos

    if find_spec("vllm"):
        try:
            check_models(file)
        except ConfigError as error:
            yield Finding("problem", "config", str(error))


def _examine_gpus(driver: Driver, footprints: list[Footprint], nodes: Nodes) -> Iterator[Finding]:
    needs_gpu = uses_gpu(footprints)
    yield gpu.check_build(footprints)
    yield from gpu.check_version()
    yield gpu.check_driver(driver, needs_gpu)
    yield from gpu.check_toolkit(Toolkit.find(), needs_gpu)
    yield from gpu.check_cards(driver, footprints)
    lines = shortfalls(footprints, nodes)
    if lines:
        yield Finding("problem", "cards", "\n".join(lines))


def _examine_host(footprints: list[Footprint], listings: list[Listing], http: HTTPOptionsSchema) -> Iterator[Finding]:
    yield from host.check_memory(footprints, listings)
    yield from host.check_disk(listings)
    yield host.check_gateway_port(http.host, http.port)
