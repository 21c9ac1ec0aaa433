"""``dpjax cut``: write the result files for another level of a saved fit's hierarchy."""

from argparse import Namespace

from dpjax._utils.text import escape_control_characters
from dpjax._utils.validation import check_count
from dpjax.cli import output
from dpjax.cli.prediction import load_posterior
from dpjax.cli.task import Engine


def run_cut(arguments: Namespace, engine: Engine) -> int:
    """Write the files, by default to ``clusters-K`` in the directory of the result."""
    cluster_count, result = check_count("--clusters", arguments.clusters), arguments.result
    post = load_posterior(arguments).cut(cluster_count)
    parent_directory = result if result.is_dir() else result.parent
    output_directory = arguments.out or parent_directory / f"clusters-{cluster_count}"
    output.check_targets(
        [output_directory / name for name in output.FILES], arguments.overwrite, []
    )
    title, unused_columns = result.name, []
    if record := post.provenance:
        level = {"merge": None, "cluster_count": cluster_count}
        post.provenance = record | {"config": record["config"] | level}
        title, unused_columns = record["data"]["file"], record["config"]["data"]["ignore"]
    output.write_results(
        output_directory,
        post,
        title,
        unused_columns,
        arguments.overwrite,
        render=engine.render_report,
    )
    print(output.format_result(post))
    directory_name = escape_control_characters(str(output_directory))
    print(f"\nThe results are in {directory_name}; start with report.html.")
    return 0
