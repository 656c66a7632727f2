"""The transform files of registration tools: ITK and ANTs, FSL and FreeSurfer."""
