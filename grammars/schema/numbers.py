"""Regular expressions for the JSON numbers in a range."""

from fractions import Fraction

from typedraft.grammars import expr as e
from typedraft.grammars.expr import Expr, Lit
from typedraft.grammars.schema.shapes import Bound

DIGIT, NONZERO = e.chars([(48, 57)]), e.chars([(49, 57)])
WHOLE = e.alt(Lit("0"), e.seq(NONZERO, e.repeat(DIGIT)))
FRACTION = e.optional(e.seq(Lit("."), e.repeat(DIGIT, 1)))
EXPONENT = e.seq(e.one_of("eE"), e.optional(e.one_of("+-")), e.repeat(DIGIT, 1, 3))
ZERO = Fraction(0)


def number_range(low: Bound | None, high: Bound | None, *, integer: bool) -> Expr:
    """Exponents are allowed only on a side of zero that has no limit."""
    if low is None and high is None and not integer:
        return e.seq(e.optional(Lit("-")), WHOLE, FRACTION, e.optional(EXPONENT))

    def mirrored(bound: Bound | None) -> Bound | None:
        return bound and Bound(-bound.value, bound.exclusive)

    def side(near: Bound | None, far: Bound | None, zero: Bound) -> Expr:
        near = max(near or zero, zero)
        if far and (far.value, not far.exclusive) <= (near.value, near.exclusive):
            return e.NOTHING
        plain = _magnitudes(near, far, integer)
        if integer or far or near.value:
            return plain
        return e.alt(plain, e.seq(NONZERO, FRACTION, EXPONENT))

    negative = side(mirrored(high), mirrored(low), Bound(ZERO, True))
    return e.alt(side(low, high, Bound(ZERO, False)), e.seq(Lit("-"), negative))


def multiples_of_fraction(step: Fraction) -> Expr:
    """For a step of 1/n, only the digits after the point matter."""
    tails = (Lit(_digits(1 + index * step)[1][1:] or "0") for index in range(step.denominator))
    fraction = e.seq(Lit("."), e.alt(*tails), e.repeat(Lit("0")))
    return e.seq(e.optional(Lit("-")), WHOLE, e.optional(fraction))


def _digits(value: Fraction) -> tuple[int, str]:
    """How many digits stand before the point, and all the digits without trailing zeros."""
    whole, rest = divmod(value, 1)
    digits = str(whole)
    while rest:
        digit, rest = divmod(rest * 10, 1)
        digits += str(digit)
    return len(str(whole)), digits.rstrip("0")


def _magnitudes(low: Bound, high: Bound | None, integer: bool) -> Expr:
    fraction = e.EMPTY if integer else FRACTION

    def digits(floor: str | None, ceiling: str | None, whole: int) -> Expr:
        """What may follow a prefix that still equals the bounds whose remaining digits are given.

        `whole` digits are left before the point; it is -1 once a digit follows the point.
        """
        if floor == "" and not low.exclusive:
            floor = None
        if ceiling == "" and (floor is not None or (high and high.exclusive)):
            return e.NOTHING
        if floor is None and ceiling is None:
            return e.repeat(DIGIT) if whole < 0 else e.seq(e.repeat(DIGIT, whole, whole), fraction)
        if whole < 0 and not floor and not ceiling:
            zeros = e.repeat(Lit("0"))
            return zeros if ceiling == "" else e.seq(zeros, NONZERO, e.repeat(DIGIT))
        stop = e.EMPTY if whole <= 0 and floor is None else e.NOTHING
        if whole == 0 and integer:
            return stop
        least = -1 if floor is None else int(floor[:1] or 0)
        most = 10 if ceiling is None else int(ceiling[:1] or 0)
        left = whole - 1 if whole > 0 else -1
        options = [e.seq(e.chars([(49 + least, 47 + most)]), digits(None, None, left))]
        for digit in {least, most} - {-1, 10} if least <= most else ():
            below = floor[1:] if floor is not None and digit == least else None
            above = ceiling[1:] if ceiling is not None and digit == most else None
            options.append(e.seq(Lit(str(digit)), digits(below, above, left)))
        return e.alt(stop, e.seq(Lit("." if whole == 0 else ""), e.alt(*options)))

    shortest, floor = _digits(low.value)
    longest, ceiling = _digits(high.value) if high else (None, None)
    if shortest == longest:
        return digits(floor, ceiling, shortest)
    between = e.repeat(DIGIT, shortest, None if longest is None else longest - 2)
    options = [digits(floor, None, shortest), e.seq(NONZERO, between, fraction)]
    if high and longest:
        options.append(_magnitudes(Bound(Fraction(10 ** (longest - 1)), False), high, integer))
    return e.alt(*options)
