import click

from seatrial.cli.options import (
    output_option,
)


@click.command()
@click.argument("rule", required=False)
@output_option("text", "json")
def explain(rule: str | None, output: str) -> None:
    """Say what a rule means and how to fix it. Without RULE, list the rules."""
    from seatrial.model.rules import all_rules, rule_named
    from seatrial.output import explanation

    rules = [rule_named(rule)] if rule else list(all_rules().values())
    if output == "json":
        click.echo(explanation.as_json(rules), nl=False)
    else:
        click.echo(explanation.in_full(rules[0]) if rule else explanation.as_list(rules), nl=False)
