"""Operations that put an image on another grid."""
