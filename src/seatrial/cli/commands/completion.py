import click


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script that completes commands and flags in a shell.

    \b
    bash: eval "$(seatrial completion bash)" in ~/.bashrc
    zsh:  eval "$(seatrial completion zsh)" in ~/.zshrc
    fish: seatrial completion fish > ~/.config/fish/completions/seatrial.fish
    """
    from click.shell_completion import get_completion_class

    completer = get_completion_class(shell)
    assert completer
    click.echo(completer(context.find_root().command, {}, "seatrial", "_SEATRIAL_COMPLETE").source())
