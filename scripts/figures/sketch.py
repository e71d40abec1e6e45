"""Boxes, arrows and text on a light card: the one style of every idea.svg."""

import math
from html import escape
from pathlib import Path

WIDTH = 800
INK, FAINT, LINE = "#1f2328", "#57606a", "#8c959f"
SENT = "#b8400b"  # whatever travels between ranks
# Tints of Okabe and Ito's palette, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, PINK = "#a6d3f0", "#f8c964", "#7fd1b4", "#f0d0e3"
WEIGHTS, GRADIENTS, OPTIMIZER, ACTIVATIONS = BLUE, ORANGE, GREEN, PINK
FORWARD, BACKWARD, UPDATE = BLUE, ORANGE, GREEN
WHITE, GREY, ABSENT = "#ffffff", "#e4e8ec", "none"


class Sketch:
    """Coordinates are pixels from the top left. A line break in a text starts a new line."""

    def __init__(self, title: str, height: int) -> None:
        self.parts = [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
            f'viewBox="0 0 {WIDTH} {height}" role="img" '
            'font-family="Helvetica, Arial, sans-serif">',
            f"<title>{escape(title)}</title>",
        ]
        self.draw_rectangle(0.5, 0.5, WIDTH - 1, height - 1, WHITE, "#d0d7de", 'rx="10"')
        self.draw_text(24, 30, title, anchor="start", size=18, bold=True)

    def draw_rectangle(
        self, x: float, y: float, width: float, height: float, fill: str, stroke: str, style: str
    ) -> None:
        self.parts.append(
            f'<rect x="{x:g}" y="{y:g}" width="{width:g}" height="{height:g}" fill="{fill}" '
            f'stroke="{stroke}" {style}/>'
        )

    def draw_text(
        self,
        x: float,
        y: float,
        text: str,
        anchor: str = "middle",
        size: int = 14,
        color: str = INK,
        bold: bool = False,
    ) -> None:
        """`y` is the middle of all the lines."""
        lines, weight = text.splitlines(), ' font-weight="bold"' if bold else ""
        for index, line in enumerate(lines):
            baseline = y + size * (0.35 + 1.3 * (index - (len(lines) - 1) / 2))
            self.parts.append(
                f'<text x="{x:g}" y="{baseline:.1f}" text-anchor="{anchor}" font-size="{size}" '
                f'fill="{color}"{weight}>{escape(line)}</text>'
            )

    def draw_heading(self, x: float, y: float, text: str) -> None:
        self.draw_text(x, y, text, anchor="start", bold=True)

    def draw_note(self, x: float, y: float, text: str, anchor: str = "middle") -> None:
        self.draw_text(x, y, text, anchor, size=13, color=FAINT)

    def draw_collective(self, x: float, y: float, text: str, anchor: str = "middle") -> None:
        self.draw_text(x, y, text, anchor, size=13, color=SENT, bold=True)

    def draw_box(
        self, x: float, y: float, width: float, height: float, text: str = "", fill: str = WHITE
    ) -> None:
        """A box that is ABSENT has only a dashed outline: it is a part that this rank lacks."""
        stroke, dashes = (LINE, ' stroke-dasharray="3 3"') if fill == ABSENT else (FAINT, "")
        self.draw_rectangle(x, y, width, height, fill, stroke, f'rx="3"{dashes}')
        self.draw_text(x + width / 2, y + height / 2, text, size=13)

    def draw_panel(self, x: float, y: float, width: float, height: float, name: str) -> None:
        """The outline of a rank or a machine."""
        self.draw_rectangle(x, y, width, height, "#f6f8fa", "#c4ccd4", 'rx="8"')
        self.draw_heading(x + 12, y + 18, name)

    def draw_arrow(
        self, *points: tuple[float, float], sent: bool = False, both: bool = False
    ) -> None:
        """Thick and red if something is `sent` along it, otherwise thin and grey."""
        color, width, head = (SENT, 2.5, 10) if sent else (FAINT, 1.5, 8)
        line = list(points)
        for tip, before in [(-1, -2), (0, 1)] if both else [(-1, -2)]:
            (x, y), (from_x, from_y) = points[tip], points[before]
            angle = math.atan2(y - from_y, x - from_x)
            left, line[tip], right = (
                (x - length * math.cos(angle + turn), y - length * math.sin(angle + turn))
                for length, turn in ((head, -0.45), (0.8 * head, 0), (head, 0.45))
            )
            self.parts.append(
                f'<polygon points="{format_points([(x, y), left, right])}" fill="{color}"/>'
            )
        self.parts.append(
            f'<polyline points="{format_points(line)}" fill="none" stroke="{color}" '
            f'stroke-width="{width}"/>'
        )

    def draw_link(self, *points: tuple[float, float]) -> None:
        """One of many paths along which ranks send, where arrows would be too crowded."""
        self.parts.append(f'<polyline points="{format_points(list(points))}" stroke="{SENT}"/>')

    def draw_exchange(self, left: float, right: float, heights: list[float]) -> None:
        """Every rank, each at its height, sends to every other and keeps a part for itself."""
        middle = sum(heights) / len(heights)
        for start in heights:
            for end in heights:
                shift = 0 if start == end else math.copysign(12, middle - end)
                self.draw_arrow((left, start - shift), (right, end + shift), sent=start != end)

    def draw_chain(
        self, y: float, height: float, steps: list[tuple[str, str]], gap: int = 22
    ) -> None:
        """Boxes across the card, each with a text and a fill, and arrows from one to the next."""
        width = (WIDTH - 48 + gap) / len(steps) - gap
        for index, (text, fill) in enumerate(steps):
            x = 24 + index * (width + gap)
            self.draw_box(x, y, width, height, text, fill)
            if index:
                self.draw_arrow((x - gap + 2, y + height / 2), (x - 2, y + height / 2))

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("\n".join([*self.parts, "</svg>\n"]), encoding="utf-8")


def format_points(points: list[tuple[float, float]]) -> str:
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
