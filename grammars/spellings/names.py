"""What languages call months, parts of the day, units, currencies and more, from Babel's CLDR."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property, lru_cache
from typing import Any

import regex
from babel import Locale
from babel.numbers import list_currencies

LANGUAGES = (
    *("en", "de", "fr", "es", "it", "pt", "nl", "sv", "da", "nb", "fi", "pl", "cs", "sk", "hu"),
    *("ro", "hr", "sl", "lt", "lv", "et", "ca", "el", "bg", "ru", "uk", "tr", "id", "ms", "vi"),
    *("hi", "bn", "th", "ar", "he", "zh", "ja", "ko"),
)
"""These are read with no `locale`. Each takes some milliseconds to load."""
WORD = r"\p{L}[\p{L}\p{M}]*"
UNITS = ("minute", "hour", "second", "day", "week", "month", "year")
"""Where two share a name, such as m, the first has it."""
HALVES = {"am": 5.5, "pm": 17.5}
"""The middle of each one's hours."""


def key(name: str) -> str:
    return re.sub(r"[\s.׳॰]", "", name).casefold()


class Names:
    """Each table but that of the currencies is by `key`."""

    def __init__(self, own: str | None) -> None:
        self._own = own
        self._languages = [*filter(None, [own]), *LANGUAGES]

    @cached_property
    def months(self) -> dict[str, list[tuple[int, str]]]:
        """Each number with a language. Listopad is November in Poland, and October in Croatia."""
        found: defaultdict[str, dict[int, str]] = defaultdict(dict)
        for language, locale in self._locales():
            for number, name in _in_any_width(locale.months):
                name = regex.sub(r"^(de |d’)", "", name)
                if language == self._own or self._own not in found[key(name)].values():
                    found[key(name)].setdefault(number, language)
        found["sept"].setdefault(9, "en")
        return {name: [*numbers.items()] for name, numbers in found.items()}

    @cached_property
    def weekdays(self) -> set[str]:
        return {key(name) for _, each in self._locales() for _, name in _in_any_width(each.days)}

    @cached_property
    def periods(self) -> dict[str, float]:
        """The middle hour of each part of the day. Short names in plain letters, such as the
        Hungarian "du", are common words elsewhere, and so count only in their own locale."""
        found: dict[str, float] = {}
        for language, locale in reversed([*self._locales()]):
            middles = dict(HALVES)
            for period, [rule, *_] in locale.day_period_rules.get(None, {}).items():
                if "from" in rule:
                    first, hours = rule["from"] // 3600, (rule["before"] - rule["from"]) // 3600
                    middles[period] = first + (hours % 24 - 1) / 2
            for width in ("wide", "abbreviated"):
                named = locale.day_periods["format"][width].items()
                for period, name in sorted(named, key=lambda each: each[0] in HALVES):
                    is_clear = language == self._own or not name.isascii() or len(name) > 4
                    if period in middles and is_clear:
                        found[key(name)] = middles[period]
        return found | HALVES

    @cached_property
    def scales(self) -> dict[str, list[int]]:
        """The powers of ten that each word may mean. A billion has 9 zeros, a Billion 12."""
        found = defaultdict(list, {"lakh": [5], "crore": [7], "bn": [9], "mn": [6]})
        for language, locale in self._locales():
            for width in ("long", "short"):
                for by_size in locale.compact_decimal_formats[width].values():
                    for size, pattern in by_size.items():
                        zeros, word = (
                            pattern.pattern.count("0"),
                            key(pattern.suffix[0].replace("'", "")),
                        )
                        is_clear = (
                            language in (self._own, "en") or not word.isascii() or len(word) > 2
                        )
                        if zeros and word and is_clear and len(size) - zeros not in found[word]:
                            found[word].append(len(size) - zeros)
        return dict(found)

    @cached_property
    def currencies(self) -> dict[str, set[str]]:
        """By their codes and symbols as they are written, the codes that each may stand for."""
        found = defaultdict(set, {code: {code} for code in list_currencies()})
        for _, locale in self._locales():
            for code, symbol in locale.currency_symbols.items():
                found[symbol].add(code)
        return dict(found)

    @cached_property
    def units(self) -> dict[str, str]:
        found: dict[str, str] = {"hrs": "hour", "mins": "minute", "secs": "second"}
        for _, locale in self._locales():
            patterns = locale._data["unit_patterns"]  # noqa: SLF001 (Babel only formats with them)
            for unit in UNITS:
                for by_plural in patterns.get(f"duration-{unit}", {}).values():
                    for pattern in by_plural.values():
                        found.setdefault(key(str(pattern).replace("{0}", "")), unit)
        return found

    def _locales(self) -> Iterator[tuple[str, Locale]]:
        return ((language, Locale.parse(language)) for language in self._languages)


def _in_any_width(names: Any) -> Iterator[tuple[Any, str]]:
    for context in ("format", "stand-alone"):
        for width in ("wide", "abbreviated"):
            yield from names[context][width].items()


@lru_cache(maxsize=16)
def names_for(locale: str | None) -> Names:
    return Names(locale)
