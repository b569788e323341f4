"""Vision-language teachers: dense image features, text embeddings, and scoring one by the other.

>>> teacher = Teacher(TeacherSpec())
>>> features = teacher(images)  # [images, rows, cols, d]
>>> scorer = QueryScorer(TextEncoder(teacher.checkpoint), QuerySpec())
>>> scorer.relevance(features.reshape(-1, teacher.features), ["car", "bus|coach"])
"""

from pop3d_jax.teachers.image import Teacher, TeacherSpec
from pop3d_jax.teachers.queries import QueryScorer, QuerySpec
from pop3d_jax.teachers.text import TextEncoder

__all__ = ["QueryScorer", "QuerySpec", "Teacher", "TeacherSpec", "TextEncoder"]
