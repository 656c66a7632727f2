"""Read Bruker ParaVision reconstructions: the frames in ``2dseq``, described by ``visu_pars``."""
