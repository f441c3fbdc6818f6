"""The top-level argument parser, and the order of its commands."""

from argparse import ArgumentParser

from .audit import add_audit_parser
from .check_data import add_check_data_parser
from .configs import add_models_parser, add_new_config_parser
from .convert import add_convert_parser
from .doctor import add_doctor_parser
from .evaluate import add_evaluate_parser
from .explain import add_explain_parser
from .export import add_export_parser
from .leaderboard import add_leaderboard_parser
from .predict import add_predict_parser
from .submission import add_submission_parser
from .train import add_train_parser


def make_parser() -> ArgumentParser:
    parser = ArgumentParser("detr-plugins", description="DETR and its family for MMDetection 3.")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    add_check_data_parser(subparsers)
    add_train_parser(subparsers)
    add_predict_parser(subparsers)
    add_evaluate_parser(subparsers)
    add_audit_parser(subparsers)
    add_explain_parser(subparsers)
    add_export_parser(subparsers)
    add_models_parser(subparsers)
    add_new_config_parser(subparsers)
    add_convert_parser(subparsers)
    add_leaderboard_parser(subparsers)
    add_submission_parser(subparsers)
    add_doctor_parser(subparsers)
    return parser
