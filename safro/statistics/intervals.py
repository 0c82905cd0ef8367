"""The stored forms of estimates. Commands that only read them do not import SciPy."""

from pydantic import BaseModel

BUCKETS = 256  # users are hashed into these clusters, so the driver's sums do not grow with the log


class Interval(BaseModel):
    """A point estimate and its confidence interval, 95% unless stated otherwise."""

    value: float
    low: float
    high: float

    @classmethod
    def from_margin(cls, value: float, margin: float) -> Interval:
        return cls(value=value, low=value - margin, high=value + margin)

    def __mul__(self, factor: float) -> Interval:
        low, high = sorted((self.low * factor, self.high * factor))
        return Interval(value=self.value * factor, low=low, high=high)

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0


class Effect(BaseModel):
    """One metric in both arms. The means are plain. The intervals are adjusted by CUPED, and
    leave outliers out."""

    control: float
    treatment: float
    difference: Interval  # a confidence sequence, except in format 1
    fixed_horizon: Interval | None = None  # of the difference; valid for a single look
    relative: Interval | None = None  # a confidence sequence; None if the control may be 0
    # Of the relative change too. Each end is a one-sided 95% bound.
    sequential_bounds: Interval | None = None
    fixed_horizon_bounds: Interval | None = None
    planned_bounds: Interval | None = None  # wider, for the four planned looks of a canary
    outlier_shares: tuple[float, float] = (0, 0)  # of the numerator, in (treatment, control)
