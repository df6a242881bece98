"""A Responses request's tools."""

from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import BeforeValidator

from gateway.conversation import Tool, ToolChoice, ToolMode, qualified
from gateway.errors import invalid
from gateway.protocols.common.tools import FreeTextFormat, choose_tools, free_text_tool
from gateway.protocols.common.wire import WireModel

TOOL_SEARCH = "tool_search"


class WireTool(WireModel):
    type: str = "function"
    name: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False
    format: FreeTextFormat | None = None
    tools: list["WireTool"] = []
    execution: str = "server"
    namespace: str | None = None


def runnable(tools: list[WireTool], param: str, namespace: str | None = None) -> Iterator[Tool]:
    """Leaves out hosted tools."""
    for index, tool in enumerate(tools):
        if tool.type == TOOL_SEARCH and tool.execution == "client":
            yield Tool(TOOL_SEARCH, tool.description, tool.parameters, kind="tool_search")
        if tool.type not in ("function", "custom", "namespace"):
            continue
        if tool.name is None:
            raise invalid(f"{param}[{index}].name", "it is required")
        if tool.type == "namespace":
            yield from runnable(tool.tools, f"{param}[{index}].tools", tool.name)
        elif tool.type == "custom":
            yield free_text_tool(tool.name, tool.description, tool.format, namespace)
        else:
            yield Tool(tool.name, tool.description, tool.parameters, tool.strict, namespace=namespace)


def _as_object(choice: Any) -> Any:
    if isinstance(choice, str) and choice not in ("none", "auto", "required"):
        raise ValueError("it should be 'none', 'auto', 'required' or an object")
    return {"type": "mode", "mode": choice} if isinstance(choice, str) else choice


class ChoiceObject(WireTool):
    mode: ToolMode = "auto"

    def neutral(self, tools: list[Tool], parallel: bool) -> ToolChoice:
        if self.type == "mode":
            return choose_tools(tools, self.mode, parallel=parallel)
        if self.type == "allowed_tools":
            names = [_name(tool) for tool in self.tools if tool.type in ("function", "custom")]
            return choose_tools(tools, self.mode, names, parallel)
        return choose_tools(tools, "required", [_name(self)], parallel=False)


def _name(reference: WireTool) -> str:
    return qualified(reference.name or reference.type, reference.namespace)


WireToolChoice = Annotated[ChoiceObject, BeforeValidator(_as_object)]
