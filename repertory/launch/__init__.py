"""Everything that turns an agent into a run. Nothing in here is public: use `repertory` or the command.

Each folder may import `core`, and those below it in this list.

    cli/          the command line
    api.py        `train`, `load_policy` and the other functions of `repertory`
    runs/         a run from start to end
    multihost/    `serve`, `join` and `replay`
    launchers/    inline, processes, launchpad, ray and compiled
    supervision/  watching nodes, restarting them, and returning to a checkpoint
    nodes/        what a node does inside its process
    policies/     saving, loading, scoring and exporting a policy
    report/       reports: a web page, figures and tables
    records/      the run folder, metrics and the display
    job/          all that a node needs, as one value
    datasets/     reading and checking datasets
    lookup/       from names to agents, add-ons and environments
    settings/     flags, keywords and settings files
    base/         the machine: cores, memory, accelerators and files
"""
