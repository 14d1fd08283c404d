"""CSV tables as tools write them and as people save them."""

import pytest

from boxwright import BoxwrightError, read_dataset
from support.label_files import get_objects_by_image, get_problem_codes, write_files

HEADER = "filename,class,xmin,ymin,xmax,ymax"
FOUR_CORNERS = "filename,class,x1,y1,x2,y2,x3,y3,x4,y4"


def read_table(directory, text):
    files = {"a.jpg": (200, 100), "labels.csv": text, "class-descriptions.csv": "/m/01,cat"}
    return read_dataset(write_files(directory, files))


@pytest.mark.parametrize(
    "text",
    [
        f"{HEADER}\na.jpg,cat,10.5,20,30,40",
        f"\ufeff{HEADER}\r\n\r\na.jpg,cat,10.5,20,30,40\r\n,,,,,\r\n",
        "My labels, June\n\nYMax;X Min;Label;File_Name;ymin;xmax\n40;10,5;cat;photos\\a.jpg;20;30",
        "filename\tclass\txmin (px)\tymin\txmax\tymax\na.jpg\t cat \t10.5\t20\t30\t40",
        f'{HEADER}\n{HEADER}\n"a.jpg","cat","10,5",20,30,40',
        "filename,width,height,class,xmin,ymin,xmax,ymax\na.jpg,200,100,cat,10.5,20,30,40",
        'ImageID,Source,LabelName,XMin,XMax,YMin,YMax\na,,/m/01,"0,0525","0,15","0,2","0,4"',
        "filename,class,x0,y0,x1,y1\na.jpg,cat,10.5,20,30,40",
        "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name,image_width,image_height\n"
        "cat,10.5,20,19.5,20,a.jpg,200,100",
        "filename,class,left,top,width,height\na.jpg,cat,10.5,20,19.5,20",
        "filename,class,x_center,y_center,width,height\na.jpg,cat,0.10125,0.3,0.0975,0.2",
        f"{HEADER},angle\na.jpg,cat,10.5,20,30,40,0",
    ],
)
def test_read_csv_table_gives_the_same_box_for_every_layout(tmp_path, text):
    assert get_objects_by_image(read_table(tmp_path, text)) == {"a.jpg": [("cat", [10.5, 20, 30, 40])]}


@pytest.mark.parametrize(
    "text",
    [
        f"{FOUR_CORNERS}\na.jpg,sign,42,20,160,24,158,80,40,76",
        "filename,class,x0,x1,x2,x3,y0,y1,y2,y3\na.jpg,sign,42,160,158,40,20,24,80,76",
        f"{FOUR_CORNERS}\na.jpg,sign,40,20,160,24,158,80,,",
        f"{FOUR_CORNERS}\na.jpg,sign,0.21,0.2,0.8,0.24,0.79,0.8,0.2,0.76",
    ],
)
def test_read_csv_table_encloses_all_corners(tmp_path, text):
    assert get_objects_by_image(read_table(tmp_path, text)) == {"a.jpg": [("sign", [40, 20, 160, 80])]}


def test_read_csv_table_does_not_take_box_sizes_for_the_image_size(tmp_path):
    assert read_table(tmp_path, f"{HEADER},width,height\na.jpg,cat,10,20,30,40,20,20").samples[0].size == (200, 100)


def test_read_csv_table_reads_flags_as_spreadsheets_write_them(tmp_path):
    rows = "\n".join(f"a.jpg,cat,1,2,3,4,{flags}" for flags in ("1.0,", "-1,TRUE", "0,no"))
    (sample,) = read_table(tmp_path, f"{HEADER},iscrowd,difficult\n{rows}").samples
    assert sample.crowd.tolist() == [True, False, False]
    assert sample.difficult.tolist() == [False, True, False]


def test_read_csv_table_skips_and_reports_negative_open_images_labels(tmp_path):
    dataset = read_table(tmp_path, "ImageID,LabelName,Confidence,XMin,XMax,YMin,YMax\na,/m/01,0,0,1,0,1")
    assert get_objects_by_image(dataset) == {"a.jpg": []}
    assert get_problem_codes(dataset) == ["negative-label"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.jpg,10,20,30,40,cat", "needs a header row"),
        ("filename,width,height,class,xmin,ymin,xmax\na.jpg,100,100,cat,10,20,30", "needs a header row"),
        ("filename,class,x,y,w,h\na.jpg,cat,10,20,30,40", "for a center and a size"),
        (f"{HEADER}\na.jpg,cat,10,5,20,30,40", "line 2.*more fields"),
        (f'{HEADER}\na.jpg,cat,10,20,"1,030",40', "line 2.*thousands or a fraction"),
        (f"{HEADER}\n\na.jpg,cat,ten,20,30,40", "line 3.*xmin.*'ten'"),
        (f"{HEADER},angle\na.jpg,cat,10,20,30,40,45", "line 2.*rotation of 45"),
        ("ImageID,LabelName,XMin,XMax,YMin,YMax\na,cat,10,30,20,40", "must be fractions"),
    ],
)
def test_read_csv_table_refuses_an_ambiguous_table(tmp_path, text, message):
    with pytest.raises(BoxwrightError, match=message):
        read_dataset(write_files(tmp_path, {"a.jpg": None, "labels.csv": text}))
