"""The masks of the string formats that are enforced."""

_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
DATE = rf"(\d{{4}}-{_DAY}|{_LEAP_YEAR}-02-29)"
CLOCK = r"([01]\d|2[0-3]):[0-5]\d:([0-5]\d|60)(\.\d+)?"
OFFSET = r"([Zz]|[+-]([01]\d|2[0-3]):[0-5]\d)"

_HOURS = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_DURATION = rf"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_HOURS})?|{_HOURS}|\d+W)"

_HEX = "[0-9a-fA-F]"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"


def _ipv6() -> str:
    """Eight groups, or fewer around one `::`. An IPv4 address may stand for the last two."""
    forms = [f"({_GROUP}:){{6}}({_GROUP}:{_GROUP}|{_IPV4})"]
    for before in range(8):
        room = 7 - before
        endings = [f"({_GROUP}:){{0,{room - 1}}}{_GROUP}"] if room else []
        endings += [f"({_GROUP}:){{0,{room - 2}}}{_IPV4}"] if room > 1 else []
        forms.append(f"{':'.join([_GROUP] * before)}::({'|'.join(endings)})?")
    return "|".join(forms)


_LABEL = "[A-Za-z0-9]+(-+[A-Za-z0-9]+)*"
_HOSTNAME = rf"{_LABEL}(\.{_LABEL})*"
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"


_QUOTED = r'"([ !#-\[\]-~]|\\[ -~])*"'
_SCHEME = "[A-Za-z][A-Za-z0-9+.-]*:"
_INTERNATIONAL = r"\xa0-\ud7ff\uf900-\ufdcf\ufdf0-\uffef\u{10000}-\u{efffd}"
_PRIVATE = r"\ue000-\uf8ff\u{f0000}-\u{10fffd}"


def _uri(*, relative: bool, international: bool) -> str:
    """RFC 3986 and 3987."""

    def char(also: str) -> str:
        extra = _INTERNATIONAL if international else ""
        return rf"([\w.~!$&'()*+,;={also}{extra}-]|%{_HEX}{_HEX})"

    def rootless(first_segment: str) -> str:
        return f"{char(first_segment)}+(/{char(':@/')}*)?"

    literal = rf"\[({_ipv6()}|[vV]{_HEX}+\.[\w.~!$&'()*+,;=:-]+)\]"
    authority = rf"//({char(':')}*@)?({literal}|{char('')}*)(:\d*)?"
    rooted = f"{authority}(/{char(':@/')}*)?|/({rootless(':@')})?"
    if relative:  # with no scheme, a colon in the first segment would be taken for one
        path = f"(({_SCHEME})?({rooted})?|{_SCHEME}{rootless(':@')}|{rootless('@')})"
    else:
        path = f"{_SCHEME}({rooted}|{rootless(':@')})?"
    query = char(":@/?" + _PRIVATE * international)
    return rf"{path}(\?{query}*)?(#{char(':@/?')}*)?"


_NAME = rf"(\w|%{_HEX}{_HEX})+"
_VARIABLE = rf"{_NAME}(\.{_NAME})*(:[1-9]\d{{0,3}}|\*)?"
_EXPANSION = rf"\{{[+#./;?&=,!@|]?{_VARIABLE}(,{_VARIABLE})*\}}"
_POINTER = "(/([^/~]|~[01])*)*"

FORMATS = {
    "date": DATE,
    "time": CLOCK + OFFSET,
    "date-time": f"{DATE}[Tt]{CLOCK}{OFFSET}",
    "duration": _DURATION,
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "email": rf"({_ATOM}(\.{_ATOM})*|{_QUOTED})@({_HOSTNAME}|\[({_IPV4}|IPv6:({_ipv6()}))\])",
    "hostname": _HOSTNAME,
    "ipv4": _IPV4,
    "ipv6": _ipv6(),
    "uri": _uri(relative=False, international=False),
    "uri-reference": _uri(relative=True, international=False),
    "iri": _uri(relative=False, international=True),
    "iri-reference": _uri(relative=True, international=True),
    "uri-template": rf"""([^\x00-\x20\x7f-\x9f"%<>\\^`{{|}}]|%{_HEX}{_HEX}|{_EXPANSION})*""",
    "json-pointer": _POINTER,
    "relative-json-pointer": rf"(0|[1-9]\d*)(#|{_POINTER})",
}
LOOSE_FORMATS = {"time", "date-time", "hostname", "email"}
"""Their masks know neither when a leap second falls, nor a name's length or its Punycode."""
