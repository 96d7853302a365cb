"""The reviews of a release: what an upgrade that succeeds does to its values, roles, webhooks and policies."""

from seatrial.rehearsal.observer import Observer
from seatrial.rehearsal.reviews.permissions import PermissionReview
from seatrial.rehearsal.reviews.policies import PolicyReview
from seatrial.rehearsal.reviews.values import ValueReview
from seatrial.rehearsal.reviews.webhooks import WebhookReview


def reviews() -> list[Observer]:
    return [ValueReview(), PermissionReview(), WebhookReview(), PolicyReview()]
