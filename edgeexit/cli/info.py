import click

from edgeexit.cli import options

_MAX_LISTED_NAMES = 30


@click.command()
@options.model
@options.engine
@options.as_json
def info(model: str, engine: str, as_json: bool) -> None:
    """Show a model's labels, segments, costs and modes.

    \b
    Example:
      edgeexit info fashion
    """
    import msgspec

    from edgeexit.bundle.archive import read_bundle
    from edgeexit.cli.output import print_json, print_line
    from edgeexit.cli.tables import print_calibrated_modes, print_segments
    from edgeexit.embedded import locate_bundle
    from edgeexit.engines.registry import join_engine_names, select_engine

    bundle = read_bundle(locate_bundle(model))
    manifest = bundle.manifest
    engine_names = [select_engine(engine, files) for files in bundle.graph_files]
    if as_json:
        print_json(msgspec.structs.asdict(manifest) | {"engine": join_engine_names(engine_names)})
        return
    for title, names in (("labels", manifest.labels), ("groups", tuple(manifest.groups))):
        if names:
            omitted_count = len(names) - _MAX_LISTED_NAMES
            suffix = f" and {omitted_count} more (--json lists all)" if omitted_count > 0 else ""
            print_line(f"{title}: {', '.join(names[:_MAX_LISTED_NAMES])}{suffix}")
    for key, text in manifest.source.items():
        print_line(f"{key}: {text}")
    click.echo()
    print_segments(manifest, engine_names)
    click.echo()
    print_calibrated_modes(bundle)
