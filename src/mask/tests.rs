//! Tests of masking, through its interface.
