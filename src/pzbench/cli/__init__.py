"""The command line. This module imports nothing, so that Ctrl-C is handled from the start."""


def main() -> None:
    try:
        import atexit
        import gc

        from pzbench.cli.failures import check_memory_limit, handle_failures
        from pzbench.common.interrupts import exit_on_signals

        atexit.register(gc.freeze)  # skips the interpreter's last garbage collections
        check_memory_limit()
        with exit_on_signals(), handle_failures():
            from pzbench.cli.app import run_app

            run_app()
    except KeyboardInterrupt:  # before the handlers were installed
        raise SystemExit(130) from None
