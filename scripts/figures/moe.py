"""The moe extra's picture: tokens travel to their experts' ranks, and back."""

from .sketch import ACTIVATIONS, GREY, ORANGE, WEIGHTS, Sketch

TOKEN_SIZE = 30
# For each rank: its tokens, and the rank of each one's expert.
ROUTES = [{"a": 1, "b": 0, "c": 1}, {"d": 1, "e": 1, "f": 0}]
FILLS = ACTIVATIONS, ORANGE  # by the rank of a token's expert


def draw_tokens(s: Sketch, center: float, y: float, routes: dict[str, int]) -> None:
    left = center - len(routes) * TOKEN_SIZE / 2
    for index, (token, rank) in enumerate(routes.items()):
        s.draw_box(left + index * TOKEN_SIZE, y, TOKEN_SIZE, TOKEN_SIZE, token, FILLS[rank])


def draw_moe() -> Sketch:
    s = Sketch("Expert parallelism: the experts stay where they are, and the tokens travel", 420)
    for rank, top in enumerate((96, 236)):
        s.draw_panel(24, top, 752, 120, f"Rank {rank}")
        s.draw_box(36, top + 44, 76, 48, "attention,\nrouter", GREY)
        s.draw_arrow((114, top + 68), (132, top + 68))
        draw_tokens(s, 180, top + 53, ROUTES[rank])
        received = {token: r for routes in ROUTES for token, r in routes.items() if r == rank}
        draw_tokens(s, 376, top + 53, received)
        s.draw_arrow((378 + len(received) * TOKEN_SIZE / 2, top + 68), (458, top + 68))
        s.draw_box(460, top + 44, 110, 48, f"experts\n{64 * rank} to {64 * rank + 63}", WEIGHTS)
        draw_tokens(s, 712, top + 53, ROUTES[rank])
    for left, right, name in ((230, 310, "dispatch"), (576, 662, "combine")):
        s.draw_exchange(left, right, [164, 304])
        s.draw_collective((left + right) / 2, 72, f"{name}:\nall-to-all")
    s.draw_note(400, 380, "A token's color is the rank of the expert that its router chose.")
    s.draw_note(400, 400, "Rank 1 gets twice as many tokens, so rank 0 waits for it.")
    return s
