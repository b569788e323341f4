"""Vision-language teachers: dense image features, text embeddings, and scoring one by the other.

>>> teacher = Teacher(TeacherSpec())
>>> features = teacher(images)  # [images, rows, cols, d]
>>> scorer = QueryScorer(TextEncoder(teacher.checkpoint), QuerySpec())
>>> scorer.over(features.reshape(-1, teacher.features)).relevance(["car", "bus|coach"])
"""

from pop3d_jax.teachers.image import Teacher, TeacherSpec
from pop3d_jax.teachers.maskclip_plus import MaskClipPlus
from pop3d_jax.teachers.queries import QueryScorer, QuerySpec
from pop3d_jax.teachers.text import TextEncoder

__all__ = ["QueryScorer", "QuerySpec", "Teacher", "TeacherSpec", "TextEncoder", "image_teacher"]


def image_teacher(spec: TeacherSpec) -> Teacher | MaskClipPlus:
    return MaskClipPlus(spec) if spec.maskclip_plus else Teacher(spec)
