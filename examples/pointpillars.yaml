# A small PointPillars in OpenPCDet's format, with only the settings that inference reads.
CLASS_NAMES: [Car, Pedestrian]

DATA_CONFIG:
  POINT_CLOUD_RANGE: [0, -12.8, -3, 32, 12.8, 1]
  POINT_FEATURE_ENCODING:
    encoding_type: absolute_coordinates_encoding
    src_feature_list: [x, y, z, intensity]
    used_feature_list: [x, y, z, intensity]
  DATA_PROCESSOR:
    - NAME: transform_points_to_voxels
      VOXEL_SIZE: [0.2, 0.2, 4]
      MAX_POINTS_PER_VOXEL: 12
      MAX_NUMBER_OF_VOXELS: {test: 12000}

MODEL:
  NAME: PointPillar
  VFE: {NAME: PillarVFE, NUM_FILTERS: [16], USE_NORM: true, USE_ABSLOTE_XYZ: true, WITH_DISTANCE: false}
  MAP_TO_BEV: {NAME: PointPillarScatter, NUM_BEV_FEATURES: 16}
  BACKBONE_2D:
    NAME: BaseBEVBackbone
    LAYER_NUMS: [1, 1]
    LAYER_STRIDES: [2, 2]
    NUM_FILTERS: [16, 32]
    UPSAMPLE_STRIDES: [1, 2]
    NUM_UPSAMPLE_FILTERS: [16, 16]
  DENSE_HEAD:
    NAME: AnchorHeadSingle
    USE_DIRECTION_CLASSIFIER: true
    NUM_DIR_BINS: 2
    DIR_OFFSET: 0.78539
    DIR_LIMIT_OFFSET: 0
    ANCHOR_GENERATOR_CONFIG:
      - {anchor_sizes: [[4.2, 1.8, 1.5]], anchor_rotations: [0, 1.57], anchor_bottom_heights: [-1.7], feature_map_stride: 2}
      - {anchor_sizes: [[0.7, 0.7, 1.8]], anchor_rotations: [0, 1.57], anchor_bottom_heights: [-1.7], feature_map_stride: 2}
    TARGET_ASSIGNER_CONFIG: {BOX_CODER: ResidualCoder}
  POST_PROCESSING:
    SCORE_THRESH: 0.3
    NMS_CONFIG: {NMS_TYPE: nms_gpu, NMS_THRESH: 0.1, NMS_PRE_MAXSIZE: 1000, NMS_POST_MAXSIZE: 50}
