"""The two themes, and all else that decides how a conversation is drawn."""

from dataclasses import dataclass

from textual.theme import Theme


@dataclass(frozen=True)
class Palette:
    name: str
    text: str
    muted: str
    faint: str  # for rules and empty bars, never for text
    accent: str
    good: str
    error: str
    background: str
    surface: str
    code_style: str  # of Pygments
    drafters: tuple[tuple[str, str], ...]  # a colour for bars, and a tint to put behind text

    def theme(self) -> Theme:
        return Theme(
            self.name,
            primary=self.accent,
            accent=self.accent,
            foreground=self.text,
            background=self.background,
            surface=self.surface,
            panel=self.surface,
            error=self.error,
            success=self.good,
            dark=self.name == "dark",
            variables={"block-cursor-foreground": self.background},
        )


DARK = Palette(
    name="dark",
    text="#dde1e8",
    muted="#8f98a8",
    faint="#3a414d",
    accent="#74aef6",
    good="#6fcf97",
    error="#ff8a80",
    background="#14171c",
    surface="#1f242c",
    code_style="github-dark",
    drafters=(("#6fcf97", "#1d4d36"), ("#f2b45a", "#5c4216"), ("#c49bf5", "#48326b"), ("#62cbe0", "#174a57")),
)
LIGHT = Palette(
    name="light",
    text="#1f2530",
    muted="#5f6877",
    faint="#cdd2da",
    accent="#1b62c0",
    good="#19804a",
    error="#b9261c",
    background="#fdfdfc",
    surface="#eef0f3",
    code_style="xcode",
    drafters=(("#19804a", "#c3ecd2"), ("#b06500", "#fbe0ae"), ("#7a3fc4", "#e4d3fa"), ("#0a7890", "#c2eaf3")),
)
PALETTES = {palette.name: palette for palette in (DARK, LIGHT)}


@dataclass(frozen=True)
class Look:
    palette: Palette = DARK
    width: int = 80
    origins: bool = False
    thinking: bool = True
    drafters: tuple[str, ...] = ()  # in the order of their colours

    def colours(self, drafter: str) -> tuple[str, str]:
        place = self.drafters.index(drafter) if drafter in self.drafters else len(self.drafters)
        return self.palette.drafters[place % len(self.palette.drafters)]
