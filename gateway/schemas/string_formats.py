"""This module has a regex for each `format` that is enforced, for the strings that a model does not write as JSON.

A value that a regex lacks would be bent into another, so each has all that people write. They do not limit the whole
length of an address or a host's name, and do not decode an `xn--` label.
"""

_FOURTH_YEAR = "(0[48]|[2468][048]|[13579][26])"
_LEAP_DAY = f"([0-9]{{2}}{_FOURTH_YEAR}|{_FOURTH_YEAR}00)-02-29"
_UP_TO_28TH = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])"
_LATER_DAY = "(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = f"([0-9]{{4}}-({_UP_TO_28TH}|{_LATER_DAY})|{_LEAP_DAY})"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_CLOCK})"

_HOURS_ON = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_YEARS_ON = "([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)"

_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_ATOM = "[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+"
_MAILBOX = rf"{_ATOM}(\.{_ATOM})*"

_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_HEX = "[0-9A-Fa-f]"
_GROUP = f"{_HEX}{{1,4}}"


def _groups(most: int) -> str:
    if most == 0:
        return ""
    return f"({_GROUP}(:{_GROUP}){{0,{most - 1}}})?"


_SHORTENED_IPV6 = "|".join(f"{_groups(before)}::{_groups(7 - before)}" for before in range(8))
_IPV6 = f"({_GROUP}(:{_GROUP}){{7}}|{_SHORTENED_IPV6})"

_USER_CHARACTER = f"([A-Za-z0-9._~!$&'()*+,;=:-]|%{_HEX}{{2}})"
_URI_CHARACTER = f"({_USER_CHARACTER}|@)"
_URI_HOST = rf"([A-Za-z0-9._~-]*|\[{_IPV6}\])"
_AUTHORITY = f"//({_USER_CHARACTER}+@)?{_URI_HOST}(:[0-9]{{1,5}})?(/{_URI_CHARACTER}*)*"
_PATH = f"/?{_URI_CHARACTER}+(/{_URI_CHARACTER}*)*"
_URI_TEXT = f"({_URI_CHARACTER}|[/?])*"

FORMAT_REGEXES = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P([0-9]+W|{_YEARS_ON}({_HOURS_ON})?|{_HOURS_ON})",
    "email": f"{_MAILBOX}@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": _IPV6,
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": rf"[A-Za-z][A-Za-z0-9+.-]*:({_AUTHORITY}|{_PATH})(\?{_URI_TEXT})?(#{_URI_TEXT})?",
}
