"""The `coordinator` command. Nothing in this package is a public Python interface."""

# name: (function or Typer app, one line of help). A module is imported only when its command runs.
COMMANDS = {
    "run": ("coordinator.cli.run:run", "Wait for a slot, then run a command in it."),
    "batch": ("coordinator.cli.batch.command:batch", "Run each line of a file as a durable job."),
    "submit": ("coordinator.cli.submit:submit", "Queue a command for a worker, and print its id."),
    "logs": ("coordinator.cli.job_output:logs", "Show or follow a job's output."),
    "wait": ("coordinator.cli.wait:wait", "Wait for jobs, and exit as they did."),
    "worker": ("coordinator.cli.worker:worker", "Run a module's tasks, or commands."),
    "enqueue": ("coordinator.cli.enqueue:enqueue", "Add a job."),
    "cancel": ("coordinator.cli.cancel_retry:cancel", "Cancel waiting or running requests."),
    "retry": ("coordinator.cli.cancel_retry:retry", "Run ended jobs again."),
    "update": ("coordinator.cli.update:update", "Change a priority, time limit or start time."),
    "signal": ("coordinator.cli.send_signal:signal", "Send a job a signal."),
    "schedule": ("coordinator.cli.schedule:app", "List, set, pause and run cron schedules."),
    "resource": ("coordinator.cli.resource:app", "List, create, change and pause resources."),
    "rate": ("coordinator.cli.rate:app", "Set rates, and see their levels."),
    "budget": ("coordinator.cli.budget:app", "Set budgets, charge them, and see what is left."),
    "status": ("coordinator.cli.status:status", "Show use, and who holds each slot."),
    "top": ("coordinator.cli.top:top", "Watch use and waiting, live."),
    "queue": ("coordinator.cli.status:queue", "Show what waits, in admission order."),
    "why": ("coordinator.cli.status:why", "Explain what holds a request back."),
    "tree": ("coordinator.cli.trees:tree", "Show a job and its descendants."),
    "releases": ("coordinator.cli.trees:releases", "Show or drain releases."),
    "history": ("coordinator.cli.history:history", "Show ended attempts."),
    "feed": ("coordinator.cli.feed:feed", "Print history from where the last run stopped."),
    "usage": ("coordinator.cli.usage:usage", "Show slot time, waits, tokens and money."),
    "erase": ("coordinator.cli.erase:erase", "Remove a tenant's or jobs' payloads and text."),
    "apply": ("coordinator.cli.apply:apply", "Make settings as a TOML file declares them."),
    "simulate": ("coordinator.cli.simulate:simulate", "Replay demand under other settings."),
    "doctor": ("coordinator.cli.doctor:doctor", "Say what is wrong, and how to cure it."),
    "recover": ("coordinator.cli.doctor:recover", "Take back expired leases now."),
    "models": ("coordinator.cli.models:app", "List, load, pin and price models; show their calls."),
    "host": ("coordinator.cli.host:host", "Load and unload this host's models."),
    "serve": ("coordinator.cli.serve:serve", "Serve the HTTP API and the dashboard."),
    "provisioner": ("coordinator.cli.provisioner:provisioner", "Start runners as demand comes."),
    "runner": ("coordinator.cli.runner:runner", "Run labelled jobs, over HTTP alone."),
    "token": ("coordinator.cli.token:app", "Create, list and revoke the service's tokens."),
    "workspace": ("coordinator.cli.workspace:app", "List and change workspaces."),
    "demand": ("coordinator.cli.workspace:demand", "Show what waits for runners."),
    "db": ("coordinator.cli.db:app", "Install, upgrade and locate the database."),
}


def main() -> None:
    from coordinator.cli.dispatch import dispatch

    dispatch(COMMANDS)
