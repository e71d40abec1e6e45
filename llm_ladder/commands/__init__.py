"""One thin module for each subcommand, with `SUMMARY`, `add_arguments(parser)` and `run(args)`.

`ladder --help` imports all of them, so each imports its implementation, and with it torch, inside
`run`. A command that calls `parser.set_defaults(flags=[])` receives unknown arguments in `flags`.
"""
