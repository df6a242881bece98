"""Tools that Anthropic defines and the client runs. Claude knows their arguments, and other models must be told."""

from gateway.conversation import Json, Tool


def _text(description: str) -> Json:
    return {"type": "string", "description": description}


def _whole(description: str) -> Json:
    return {"type": "integer", "description": description}


def _pair(description: str) -> Json:
    return {"type": "array", "items": {"type": "integer"}, "description": description}


def _one_of(*words: str) -> Json:
    return {"type": "string", "enum": list(words)}


_EDITS = {
    "path": _text("The file or folder."),
    "view_range": _pair("For view: the first and last line, counted from 1. A last line of -1 is the file's end."),
    "file_text": _text("For create: all of the new file."),
    "old_str": _text("For str_replace: the text to replace. It must occur exactly once."),
    "new_str": _text("For str_replace: the text to put in its place."),
    "insert_line": _whole("For insert: the line after which the text goes, or 0 for the start."),
}
_INSERTED = {"insert_text": _text("For insert: the text to add.")}
_COMMANDS = ("view", "create", "str_replace", "insert")
_ACTIONS = ("screenshot", "key", "type", "mouse_move", "left_click", "right_click", "middle_click", "double_click")
_ACTIONS += ("left_click_drag", "cursor_position")  # type: ignore[assignment]
_LATER_ACTIONS = ("triple_click", "left_mouse_down", "left_mouse_up", "scroll", "hold_key", "wait")


def client_tool(kind: str, name: str | None, screen: tuple[int | None, int | None]) -> Tool | None:
    """None for a tool that only Anthropic's servers run."""
    family, _, version = kind.rpartition("_")
    match family:
        case "bash":
            description, required = "Runs a command in a bash shell, which keeps its state between calls.", []
            arguments = {
                "command": _text("The command."),
                "restart": {"type": "boolean", "description": "Start a new shell."},
            }
        case "text_editor":
            description, required = "Shows, creates and edits text files, and lists folders.", ["command", "path"]
            undo = ["undo_edit"] * (version < "20250429")
            inserted = (
                _INSERTED if version >= "20250728" else {"new_str": _text("For str_replace and insert: the new text.")}
            )
            arguments = {"command": _one_of(*_COMMANDS, *undo)} | _EDITS | inserted
        case "memory":
            description, required = "Keeps notes between conversations, as files under /memories.", ["command"]
            arguments = {"command": _one_of(*_COMMANDS, "delete", "rename")} | _EDITS | _INSERTED
            arguments |= {
                "old_path": _text("For rename: the present path."),
                "new_path": _text("For rename: the new one."),
            }
        case "computer":
            description, required = (
                "Uses the mouse and keyboard of a screen of {} by {} pixels.".format(*screen),
                ["action"],
            )
            arguments = {
                "action": _one_of(*_ACTIONS, *(_LATER_ACTIONS if version >= "20250124" else ())),
                "coordinate": _pair("The x and y of a click, a move or a scroll, or of a drag's end."),
                "start_coordinate": _pair("The x and y of a drag's start."),
                "text": _text("What to type, or keys such as ctrl+s."),
                "scroll_direction": _one_of("up", "down", "left", "right"),
                "scroll_amount": _whole("In clicks of the wheel."),
                "duration": {"type": "number", "description": "Seconds to wait, or to hold a key."},
            }
        case _:
            return None
    return Tool(name or family, description, {"type": "object", "properties": arguments, "required": required})
